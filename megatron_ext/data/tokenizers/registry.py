"""From tokenizer flags to a tokenizer, or to what is wrong with them."""

import os
from collections.abc import Iterator

from megatron.training.config import TokenizerConfig

from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.data.tokenizers.flags import (
    MAKERS,
    missing_tokenizer_flags,
    tokenizer_flag,
    tokenizer_inputs,
)
from megatron_ext.data.tokenizers.registered import Registered
from megatron_ext.data.tokenizers.upstream import upstream_tokenizer
from megatron_ext.errors import UsageError
from megatron_ext.registry import TOKENIZERS

_TAKE_HUB_NAMES = ("HuggingFaceTokenizer", "SFTTokenizer", "MultimodalTokenizer")


def tokenizer_files(config: TokenizerConfig) -> dict[str, str]:
    return {dest: path for dest, path in tokenizer_inputs(config).items() if dest != "vocab_size"}


def build_tokenizer(config: TokenizerConfig, eod_token: str | None = None) -> Tokenizer:
    if config.tokenizer_type is None:
        raise UsageError("missing --tokenizer-type.")
    problems = [*missing_tokenizer_flags(config), *_unusable(config)]
    if problems:
        raise UsageError(*problems)
    try:
        tokenizer = _build(config)
    except Exception as error:  # Each library has its own ways of rejecting a file.
        given = " ".join(
            f"{tokenizer_flag(d)} {value}" for d, value in tokenizer_inputs(config).items()
        )
        message = error.problems[0] if isinstance(error, UsageError) else str(error)
        reason = " ".join(message.split())[:300] or "it is not in the expected format"
        raise UsageError(f"cannot load a {config.tokenizer_type} from {given}: {reason}") from error
    if eod_token is not None:
        tokenizer.eod = _token_id(tokenizer, eod_token)
    return tokenizer


def _build(config: TokenizerConfig) -> Tokenizer:
    kind = config.tokenizer_type
    if kind in TOKENIZERS:
        return Tokenizer(kind, Registered(TOKENIZERS[kind](config), config))
    if kind in MAKERS:
        from megatron_ext.data.tokenizers import makers

        return getattr(makers, MAKERS[kind])(config)
    return upstream_tokenizer(config)


def _unusable(config: TokenizerConfig) -> Iterator[str]:
    for dest, path in tokenizer_files(config).items():
        folder, _, name = path.rpartition("/")
        could_be_on_hub = "/" not in folder and name and not path.startswith(("/", ".", "~"))
        is_hub_name = config.tokenizer_type in _TAKE_HUB_NAMES and could_be_on_hub
        if not os.path.exists(path) and not is_hub_name:
            yield f"{tokenizer_flag(dest)} {path}: no such file."
    if config.tokenizer_type in MAKERS and config.special_tokens:
        yield (
            f"--tokenizer-special-tokens: a {config.tokenizer_type} has its maker's. "
            "To add more, use HuggingFaceTokenizer."
        )


def _listed_id(tokenizer: Tokenizer, token: str) -> int | None:
    """The id of a control token such as SentencePiece's </s>, which no text is encoded as."""
    library = getattr(tokenizer.inner, "_tokenizer", None)
    pieces = getattr(library, "tokenizer", None)
    if pieces is None or not hasattr(pieces, "piece_to_id"):
        return None
    found = pieces.piece_to_id(token)
    return found if pieces.id_to_piece(found) == token else None


def _token_id(tokenizer: Tokenizer, token: str) -> int:
    ids = []
    if token.isdecimal():
        ids = [int(token)]
    elif token in getattr(tokenizer.inner, "special_ids", ()):
        ids = [tokenizer.inner.special_ids[token]]
    elif (listed := _listed_id(tokenizer, token)) is not None:
        ids = [listed]
    elif tokenizer.reads_text:
        ids = tokenizer.tokenize_bare(token)
        # A tokenizer answers a word that it lacks with its unknown token.
        if tokenizer.detokenize(ids, skip_special_tokens=False).strip() != token.strip():
            ids = []
    if len(ids) != 1 or ids[0] >= tokenizer.vocab_size:
        raise UsageError(
            f"--eod-token {token} is not one token of this vocabulary. Give the text of one, or "
            f"an id below {tokenizer.vocab_size}."
        )
    return ids[0]
