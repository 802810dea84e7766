"""From tokenizer flags to a tokenizer, or to what is wrong with them."""

import os
from collections.abc import Callable, Iterator

from megatron.training.config import TokenizerConfig

from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.data.tokenizers.upstream import upstream_tokenizer
from megatron_ext.errors import UsageError

_BUILDERS: dict[str, Callable[[TokenizerConfig], Tokenizer]] = {}

_FILES = ("tokenizer_model", "vocab_file", "merge_file")
# What a type needs if that is not `tokenizer_model`.
_NEEDS = {
    "GPT2BPETokenizer": ("vocab_file", "merge_file"),
    "BertWordPieceLowerCase": ("vocab_file",),
    "BertWordPieceCase": ("vocab_file",),
    "NullTokenizer": ("vocab_size",),
    "NullMultimodalTokenizer": ("vocab_size",),
}
_TAKE_HUB_NAMES = ("HuggingFaceTokenizer", "SFTTokenizer", "MultimodalTokenizer")


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _needs(config: TokenizerConfig) -> tuple[str, ...]:
    return _NEEDS.get(config.tokenizer_type, ("tokenizer_model",))


def tokenizer_files(config: TokenizerConfig) -> dict[str, str]:
    return {field: getattr(config, field) for field in _FILES if getattr(config, field)}


def missing_flags(config: TokenizerConfig) -> Iterator[str]:
    if missing := [_flag(field) for field in _needs(config) if not getattr(config, field)]:
        yield f"--tokenizer-type {config.tokenizer_type} needs {' and '.join(missing)}."


def _missing_files(config: TokenizerConfig) -> Iterator[str]:
    for field in _needs(config):
        path = getattr(config, field)
        if field in _FILES and path and not os.path.exists(path):
            could_be_on_hub = not path.startswith(("/", ".", "~")) and path.count("/") <= 1
            if not (config.tokenizer_type in _TAKE_HUB_NAMES and could_be_on_hub):
                yield f"{_flag(field)} {path}: no such file."


def build_tokenizer(config: TokenizerConfig) -> Tokenizer:
    if config.tokenizer_type is None:
        raise UsageError("missing --tokenizer-type.")
    if problems := [*missing_flags(config), *_missing_files(config)]:
        raise UsageError(*problems)
    try:
        return _BUILDERS.get(config.tokenizer_type, upstream_tokenizer)(config)
    except UsageError:
        raise
    except Exception as error:  # Each library has its own ways of rejecting a file.
        given = " ".join(f"{_flag(field)} {getattr(config, field)}" for field in _needs(config))
        reason = " ".join(str(error).split())[:300] or "it is not in the expected format"
        raise UsageError(f"cannot load a {config.tokenizer_type} from {given}: {reason}") from error
