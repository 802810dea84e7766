"""A corpus described for a person: its sizes, how it was made, and a sample of it."""

import os
from collections.abc import Iterator

import numpy as np

from megatron_ext.data.corpus import Corpus, Metadata
from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.errors import UsageError

_CHUNK_DOCUMENTS = 2**20
_FILE_FIELDS = {"tokenizer_model", "vocab_file", "merge_file"}


def printable(text: str) -> str:
    """The text with escapes for whatever a terminal would act on, since strangers wrote it."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def recorded_tokenizer(made: Metadata) -> Tokenizer:
    """As Megatron builds it. It is imported only here, since `inspect` mostly does without."""
    from megatron.training.config import TokenizerConfig

    from megatron_ext.data.tokenizers.registry import build_tokenizer

    files = recorded_files(made)
    return build_tokenizer(
        TokenizerConfig(tokenizer_type=made.tokenizer_type, vocab_size=made.vocab_size, **files)
    )


def recorded_files(made: Metadata) -> dict[str, str]:
    """A record may come from anyone, so it never starts a download or runs a tokenizer's code."""
    if not made.tokenizer_files.keys() <= _FILE_FIELDS:
        raise UsageError("its record names something other than a tokenizer's files.")
    return {name: _on_this_machine(path) for name, path in made.tokenizer_files.items()}


def _on_this_machine(path: str) -> str:
    if os.path.isabs(path) and (os.path.isfile(path) or os.path.isdir(path)):
        return path
    from huggingface_hub import try_to_load_from_cache  # It takes a quarter of a second.

    try:
        cached = try_to_load_from_cache(path, "tokenizer_config.json")
    except ValueError:  # Not the name of a model on the Hub.
        cached = None
    if not isinstance(cached, str):
        raise UsageError(f"{path} is not on this machine.")
    return os.path.dirname(cached)


def facts(corpus: Corpus) -> Iterator[tuple[str, str]]:
    yield "documents", f"{corpus.documents:,}"
    if len(corpus.lengths) != corpus.documents:
        yield "sequences", f"{len(corpus.lengths):,}"
    yield "tokens", f"{corpus.tokens:,} ({corpus.dtype})"
    if corpus.tokens:
        yield "lengths", _lengths(corpus)
    made = corpus.metadata
    if made is None:
        yield "tokenizer", "not recorded"
        return
    source = ""
    if made.tokenizer_files:
        source = " from " + " and ".join(made.tokenizer_files.values())
    yield "tokenizer", f"{made.tokenizer_type}{source}, {made.vocab_size:,} tokens"
    yield "largest id", str(made.largest_id)
    yield "document end", f"id {made.eod}" if made.ends_documents_with_eod else "not marked"
    if made.skipped_records:
        yield "skipped", f"{made.skipped_records:,} invalid records"


def _lengths(corpus: Corpus) -> str:
    # Counted by length, in chunks: there may be billions of documents.
    counts: dict[int, int] = {}
    for first in range(0, corpus.documents, _CHUNK_DOCUMENTS):
        chunk = np.diff(corpus.document_starts(first, _CHUNK_DOCUMENTS + 1))
        for length, count in zip(*np.unique(chunk, return_counts=True), strict=True):
            counts[int(length)] = counts.get(int(length), 0) + int(count)
    lengths = sorted(counts)
    up_to = np.cumsum([counts[length] for length in lengths])
    median = lengths[up_to.searchsorted(0.5 * corpus.documents)]
    high = lengths[up_to.searchsorted(0.99 * corpus.documents)]
    return (
        f"shortest {lengths[0]:,}, median {median:,}, mean {corpus.tokens / corpus.documents:,.1f},"
        f" 99th percentile {high:,}, longest {lengths[-1]:,}"
    )


def samples(
    corpus: Corpus, tokenizer: Tokenizer | None, count: int, tokens: int
) -> Iterator[tuple[str, str]]:
    """The beginnings of `count` documents, spread evenly from the first to the last."""
    numbers = np.linspace(0, corpus.documents - 1, min(count, corpus.documents))
    for number in map(round, numbers):
        start, end = map(int, corpus.document_starts(number, 2))
        ids = corpus.read(start, min(tokens, end - start)).tolist()
        text = _decoded(ids, tokenizer)
        if end - start > tokens:
            text += " ..."
        yield f"document {number}", text


def _decoded(ids: list[int], tokenizer: Tokenizer | None) -> str:
    if tokenizer and tokenizer.reads_text and all(0 <= id_ < tokenizer.vocab_size for id_ in ids):
        return tokenizer.detokenize(ids, skip_special_tokens=False)
    return " ".join(map(str, ids))
