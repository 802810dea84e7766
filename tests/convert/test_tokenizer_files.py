import base64
from pathlib import Path

import pytest
import transformers
from megatron.training.argument_utils import tokenizer_config_from_args

from megatron_ext.checkpoints.architecture import with_defaults
from megatron_ext.convert.tokenizer_files import export_tokenizer
from megatron_ext.data.tokenizers.registry import build_tokenizer
from megatron_ext.preprocess import tokenizer_training as training
from tests.convert.tiny_models import save_tokenizer

TEXT = "The other words, and 789 more."


def files_for(kind, folder):
    if kind == "Llama2Tokenizer":
        training.train_sentencepiece(Path(__file__).read_text().splitlines(), 400, folder)
        return {"tokenizer_model": str(folder / "tokenizer.model")}
    if kind in ("Llama3Tokenizer", "QwenTokenizer"):
        pieces = [*(bytes([byte]) for byte in range(256)), b"he", b"the", b" w"]
        lines = (f"{base64.b64encode(piece).decode()} {id_}\n" for id_, piece in enumerate(pieces))
        (folder / "ranks").write_text("".join(lines))
        return {"tokenizer_model": str(folder / "ranks")}
    tokenizer = save_tokenizer(folder)
    if kind == "GPT2BPETokenizer":
        vocabulary, merges = tokenizer.backend_tokenizer.model.save(str(folder))
        return {"vocab_file": vocabulary, "merge_file": merges}
    return {"tokenizer_model": str(folder / "tokenizer.json")}


@pytest.mark.parametrize("kind", ["Llama2", "Llama3", "Qwen", "GPT2BPE", "DeepSeekV2"])
def test_other_tokenizer_types_give_the_same_ids_in_transformers(kind, tmp_path):
    kind, out = f"{kind}Tokenizer", tmp_path / "out"
    args = with_defaults({"tokenizer_type": kind, **files_for(kind, tmp_path)})
    ours = build_tokenizer(tokenizer_config_from_args(args))
    transformers.LlamaConfig().save_pretrained(out)
    assert export_tokenizer(ours, args, out) is None
    theirs = transformers.AutoTokenizer.from_pretrained(out)
    assert theirs.encode(TEXT) == list(ours.tokenize(TEXT))
