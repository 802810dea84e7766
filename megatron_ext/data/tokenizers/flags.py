"""Which flags each tokenizer type needs."""

from collections.abc import Iterator
from typing import Any

from megatron_ext.registry import TOKENIZERS

# By type, its function in `makers.py`. That is imported only then, with its two libraries.
MAKERS = {"Llama3Tokenizer": "llama3", "QwenTokenizer": "qwen", "DeepSeekV2Tokenizer": "deepseek"}
_MODEL = ("tokenizer_model",)
# The alternatives of each type that takes anything but --tokenizer-model.
_ALTERNATIVES: dict[str, list[tuple[str, ...]]] = {
    "GPT2BPETokenizer": [("vocab_file", "merge_file")],
    "BertWordPieceLowerCase": [("vocab_file",)],
    "BertWordPieceCase": [("vocab_file",)],
    "NullTokenizer": [("vocab_size",)],
    "NullMultimodalTokenizer": [("vocab_size",)],
    "QwenTokenizer": [("vocab_file", "merge_file"), _MODEL, ("vocab_file",)],
}


def _alternatives(values: Any) -> list[tuple[str, ...]]:
    if values.tokenizer_type in TOKENIZERS:  # A user's own may need no file.
        return [_MODEL, ()]
    return _ALTERNATIVES.get(values.tokenizer_type, [_MODEL])


def tokenizer_inputs(values: Any) -> dict[str, Any]:
    """What the tokenizer is built from, by dest. `values` are arguments or a `TokenizerConfig`."""
    for dests in _alternatives(values):
        if all(getattr(values, dest) for dest in dests):
            return {dest: getattr(values, dest) for dest in dests}
    return {}


def missing_tokenizer_flags(values: Any) -> Iterator[str]:
    alternatives = _alternatives(values)[:2]
    if values.tokenizer_type and not tokenizer_inputs(values) and all(alternatives):
        needs = ", or ".join(" and ".join(map(tokenizer_flag, dests)) for dests in alternatives)
        yield f"--tokenizer-type {values.tokenizer_type} needs {needs}."


def tokenizer_flag(dest: str) -> str:
    return "--" + dest.replace("_", "-")
