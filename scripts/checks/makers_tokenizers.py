"""Hold Llama3Tokenizer and QwenTokenizer against their makers' own code and files.

It downloads the makers' wheels into a temporary folder, and runs the tokenizer of each.
"""

import argparse
import importlib
import random
import subprocess
import sys
import tempfile
import types
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

from megatron_ext.compat.imports import import_megatron
from megatron_ext.preprocess.batch_encoding import encoder_of

WHEELS = ["llama-models==0.3.0", "qwen-agent==0.0.34"]
# Text, and the ids that Meta's and Qwen's code gave for it.
KNOWN = [
    ("Hello, world!", [9906, 11, 1917, 0], [9707, 11, 1879, 0]),
    ("你好\uff0c世界", [57668, 53901, 3922, 102616], [108386, 3837, 99489]),
    ("ok 🙂🚀", [564, 28584, 9468, 248, 222], [562, 27484, 145836]),
    (
        "1234567 3.14",
        [4513, 10961, 22, 220, 18, 13, 975],
        [16, 17, 18, 19, 20, 21, 22, 220, 18, 13, 16, 19],
    ),
    ("e\u0301", [68, 54939], [963]),
]
SCRIPTS = [
    (0x4E00, 0x9FFF),  # Han
    (0x3041, 0x30FF),  # kana
    (0xAC00, 0xD7A3),  # Hangul
    (0x1100, 0x11FF),  # jamo, which NFC composes
    (0x1F300, 0x1FAFF),  # emoji
    (0x0410, 0x044F),  # Cyrillic
    (0x0621, 0x0669),  # Arabic, with its digits
    (0x0900, 0x097F),  # Devanagari
    (0x00A0, 0x036F),  # Latin, and combining marks
    (0x0000, 0x007F),
]
SPACES = [" ", "  ", "\t", "\n", "\r\n", "\n\n", " \n ", "\u00a0", "\u3000", " " * 17, ""]
ODDITIES = [
    *("I'LL", "don't", "WE'VE", "👩\u200d👩\u200d👧", "🇯🇵", "\ufeff", "½²"),
    *("<|endoftext|>", "<|im_start|>", "<|extra_204|>", "<|end_of_text|>", "<|eot_id|>"),
]
# Meta cuts these before encoding them.
LONG = ["a" * 60_000, " " * 60_000 + "x", "word " * 90_000]


def varied_lines(count: int, seed: int) -> Iterator[str]:
    lots = random.Random(seed)
    prose = [line for topic in topics.values() for line in topic.splitlines() if line]
    code = Path(argparse.__file__).read_text().splitlines()

    def letters() -> str:
        first, last = lots.choice(SCRIPTS)
        return "".join(chr(lots.randint(first, last)) for _ in range(lots.randint(1, 12)))

    kinds: list[Callable[[], str]] = [
        letters,
        letters,
        lambda: lots.choice(prose),
        lambda: lots.choice(code),
        lambda: lots.choice(ODDITIES),
        lambda: f"{lots.randrange(10 ** lots.randint(1, 18))}{lots.choice(['', '.5', ',000'])}",
    ]
    for _ in range(count):
        parts = (lots.choice(SPACES) + lots.choice(kinds)() for _ in range(lots.randint(1, 6)))
        yield "".join(parts) + lots.choice(SPACES)


def unpack_wheels(folder: Path, wheels: Path | None) -> None:
    if wheels is None:
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
        subprocess.run([sys.executable, "-m", "pip", *download, *WHEELS], check=True)
    for wheel in (wheels or folder).glob("*.whl"):
        zipfile.ZipFile(wheel).extractall(folder)


def makers_module(folder: Path, name: str) -> types.ModuleType:
    """Without running its packages' `__init__`, which import far more than a tokenizer needs."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = types.ModuleType(".".join(parts[:depth]))
        package.__path__ = [str(folder.joinpath(*parts[:depth]))]
        sys.modules[package.__name__] = package
    return importlib.import_module(name)


def agrees(
    kind: str,
    path: Path,
    theirs: Callable[[str], list[int]],
    special_ids: dict[str, int],
    known: dict[str, list[int]],
    lines: list[str],
) -> bool:
    from megatron.training.config import TokenizerConfig

    from megatron_ext.data.tokenizers.registry import build_tokenizer

    ours = build_tokenizer(TokenizerConfig(tokenizer_type=kind, tokenizer_model=str(path)))
    encoded = list(zip(lines, encoder_of(ours)(lines), strict=True))

    def kept(text: str) -> str:
        return unicodedata.normalize("NFC", text) if kind == "QwenTokenizer" else text

    wrong = {
        "known encodings": [text for text, ids in known.items() if ours.tokenize(text) != ids],
        "special ids": [name for name, _ in special_ids.items() ^ ours.special_ids.items()],
        "encodings": [text for text, ids in encoded if ids != theirs(text)],
        "round trips": [text for text, ids in encoded if ours.detokenize(ids) != kept(text)],
    }
    print(f"{kind}: {len(lines):,} lines, {sum(len(ids) for _, ids in encoded):,} tokens")
    for name, texts in wrong.items():
        print(f"  {name}: {len(texts)} differ", *(ascii(text[:80]) for text in texts[:3]))
    return not any(wrong.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--wheels", type=Path, help="a folder that holds the two wheels already")
    options = parser.parse_args()
    import_megatron()
    lines = [*varied_lines(options.lines, options.seed), *LONG]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        unpack_wheels(folder, options.wheels)
        llama_file = folder / "llama_models/llama3/tokenizer.model"
        meta = makers_module(folder, "llama_models.llama3.tokenizer").Tokenizer(llama_file)
        qwen = makers_module(folder, "qwen_agent.utils.tokenization_qwen").tokenizer
        results = [
            agrees(
                "Llama3Tokenizer",
                llama_file,
                lambda text: meta.encode(text, bos=False, eos=False),
                meta.special_tokens,
                {text: ids for text, ids, _ in KNOWN},
                lines,
            ),
            agrees(
                "QwenTokenizer",
                folder / "qwen_agent/utils/qwen.tiktoken",
                qwen.encode,
                qwen.special_tokens,
                {text: ids for text, _, ids in KNOWN},
                lines,
            ),
        ]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
