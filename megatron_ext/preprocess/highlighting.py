"""What `inspect` shows of a file of conversations: its lengths, and the tokens that are trained."""

import itertools
import sys
from collections.abc import Iterator

import numpy as np

from megatron_ext.chat.conversations import Example
from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.errors import print_notices
from megatron_ext.preprocess.conversations import TokenizedFile
from megatron_ext.preprocess.inspection import printable

_OPEN, _CLOSE = "[[", "]]"
_GREEN, _PLAIN = "\x1b[32m", "\x1b[0m"


def show_conversations(
    file: TokenizedFile, tokenizer: Tokenizer, samples: int, most_tokens: int | None
) -> None:
    print_notices(list(file.notes()))
    lengths = file.lengths()
    lines = [printable(str(file.path)), f"  rows     {file.rows:,}, as {len(file):,} texts"]
    if len(file):
        trained = np.count_nonzero(file.arrays["is_answer"])
        least, median, most_of_all, most = np.percentile(lengths, [0, 50, 95, 100])
        lines += [
            f"  tokens   {lengths.sum():,}, of which {trained:,} are {_OPEN}trained{_CLOSE}",
            f"  lengths  {least:,.0f} to {most:,.0f}; median {median:,.0f}, "
            f"95% up to {most_of_all:,.0f}",
        ]
    for row in sample_rows(file, samples):
        for example in map(file.__getitem__, file.examples_of(row, row + 1)):
            counts = f"{len(example.tokens):,} tokens, {example.is_answer.sum():,} trained"
            lines.append(f"  row {row + 1:,}: {counts}")
            lines.append(f"    {_highlighted(example[:most_tokens], tokenizer)}")
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))


def sample_rows(file: TokenizedFile, count: int) -> list[int]:
    """Spread evenly from the first row to the last."""
    return np.unique(np.linspace(0, file.rows - 1, min(count, file.rows), dtype=int)).tolist()


def stretches(example: Example, tokenizer: Tokenizer) -> Iterator[tuple[str, bool]]:
    """An example's text in parts, each with whether its tokens are trained."""
    borders = [0, *np.flatnonzero(np.diff(example.is_answer)) + 1, len(example.tokens)]
    shown = ""
    for start, end in itertools.pairwise(borders):
        # From the start each time: alone, a part could lose its leading space.
        text = tokenizer.detokenize(example.tokens[:end].tolist(), skip_special_tokens=False)
        yield text[len(shown) :], bool(example.is_answer[start])
        shown = text


def _highlighted(example: Example, tokenizer: Tokenizer) -> str:
    parts = []
    for text, is_trained in stretches(example, tokenizer):
        part = printable(text)
        if is_trained:
            part = f"{_OPEN}{part}{_CLOSE}"
            part = f"{_GREEN}{part}{_PLAIN}" if sys.stdout.isatty() else part
        parts.append(part)
    return "".join(parts)
