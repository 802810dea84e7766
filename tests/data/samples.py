"""Small texts and tokenizers, and the commands that the data tests share."""

import base64
import json
import random
from pathlib import Path

from megatron_ext.cli import main

SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "def area(radius):\treturn 3.14159 * radius ** 2",
    "你好世界。今天天气很好。",
    "Größe, naïve café, привет 🙂🚀",
    "It's 1234567 o'clock,  they've said",
    'a "quoted" back\\slash',
]
_lots = random.Random(0)
TEXTS = [f"{n} " + " ".join(_lots.choices(SENTENCES, k=_lots.randint(1, 4))) for n in range(60)]
END = "<|endoftext|>"


def jsonl(texts, key="text"):
    return "".join(json.dumps({key: text}, ensure_ascii=False) + "\n" for text in texts)


def write_jsonl(path, texts=TEXTS):
    path.write_text(jsonl(texts), "utf-8")
    return path


def preprocess(source, prefix, *flags):
    """Returns the prefix to train on."""
    main(preprocess_words(source, prefix, *flags))
    return f"{prefix}_text_document"


def preprocess_words(source, prefix, *flags):
    return f"preprocess --input {source} --output-prefix {prefix} {' '.join(flags)}".split()


def stored(prefix):
    return [Path(f"{prefix}.{suffix}").read_bytes() for suffix in ("bin", "idx")]


def sequences_in(prefix):
    """As upstream's reader sees them."""
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    dataset = IndexedDataset(prefix)
    return [dataset[index].tolist() for index in range(len(dataset))]


def tokenizer_config(flags):
    from megatron.training.argument_utils import tokenizer_config_from_args
    from megatron.training.config import TokenizerConfig

    from megatron_ext.arguments.parser import build_tool_parser

    parser = build_tool_parser("test", None, tokenizer=TokenizerConfig)
    return tokenizer_config_from_args(parser.parse_args(flags.split()))


def load(flags, eod_token=None):
    from megatron_ext.data.tokenizers.registry import build_tokenizer

    return build_tokenizer(tokenizer_config(flags), eod_token)


def hugging_face(folder):
    return f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {folder}"


def write_variant(source, folder, template=None, **settings):
    """The tokenizer in `source`, with other settings, or with tokens around every text."""
    from tokenizers import Tokenizer, processors

    backend = Tokenizer.from_file(str(source / "tokenizer.json"))
    if template:
        special = [(END, backend.token_to_id(END))]
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=special)
    folder.mkdir()
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


RANKED = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the", b"12", b"123", b"1234"]


def write_tiktoken(path):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(RANKED))
    path.write_text("".join(lines))
    return path
