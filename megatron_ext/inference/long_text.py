"""The tokens of a long text, from pieces of it. Tokenizing it whole takes 300 bytes a character.

A piece ends at the end of a word, where the text that follows changes no token before it. The next
piece is tokenized behind the end of this one, so it gets no leading space or token of its own.
"""

import re
from collections.abc import Callable, Iterable, Iterator

from megatron_ext.data.tokenizers.base import Tokenizer

Encode = Callable[[str], list[int]]

_CONTEXT = 512
"""The characters on each side of a cut that the tokenizer is shown. No token is nearly as long."""
_MOST_TRIES = 16
_METAS_PIECE = 400_000
"""Meta's tokenizer itself cuts a text after this many characters, even inside a word."""
_WORD_END = re.compile(r"\w\b")


def encode_blocks(
    blocks: Iterable[str], encode: Encode, tokenizer: Tokenizer | None = None
) -> Iterator[int]:
    """`encode("".join(blocks))`."""
    if tokenizer and tokenizer.kind == "Llama3Tokenizer" and not tokenizer.fast_backend:
        return _in_metas_pieces(blocks, encode)
    return _between_words(blocks, encode)


def _in_metas_pieces(blocks: Iterable[str], encode: Encode) -> Iterator[int]:
    text = ""
    for block in blocks:
        text += block
        while len(text) >= _METAS_PIECE:
            yield from encode(text[:_METAS_PIECE])
            text = text[_METAS_PIECE:]
    yield from encode(text)


def _between_words(blocks: Iterable[str], encode: Encode) -> Iterator[int]:
    """A stretch with no safe cut in it is tokenized whole."""
    closing = _closing_tokens(encode)

    def unclosed(text: str) -> list[int]:
        tokens = encode(text)
        return tokens[: len(tokens) - len(closing)]

    text = ""
    done = 0  # The tokens at the start of `text` that belong to the piece before.
    for block in blocks:
        searched = max(_CONTEXT, len(text) - _CONTEXT)
        text += block
        cut = _safe_cut(text, searched, unclosed)
        if cut is not None:
            yield from unclosed(text[:cut])[done:]
            text = text[cut - _CONTEXT :]
            done = len(unclosed(text[:_CONTEXT]))
    yield from encode(text)[done:]


def _closing_tokens(encode: Encode) -> list[int]:
    """Those that the tokenizer puts after every text."""
    around = encode("")
    digit = encode("0")
    opening = 0
    while opening < len(around) and around[opening] == digit[opening]:
        opening += 1
    return around[opening:]


def _safe_cut(text: str, start: int, encode: Encode) -> int | None:
    """One of the last ends of words after `start`."""
    ends = [match.end() for match in _WORD_END.finditer(text, start)]
    ends = [end for end in ends if end + _CONTEXT <= len(text)]
    for cut in reversed(ends[-_MOST_TRIES:]):
        before = encode(text[cut - _CONTEXT : cut])
        across = encode(text[cut - _CONTEXT : cut + _CONTEXT])
        if across[: len(before)] == before:
            return cut
    return None
