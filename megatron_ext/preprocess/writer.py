"""Writes one corpus in a work folder, so that it can be continued, and then publishes it whole.

Upstream's builder keeps the index in memory, and cannot take up a file that it left off.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from megatron.core.datasets.indexed_dataset import DType

from megatron_ext.data.corpus import INDEX_HEADER, INDEX_MAGIC, Metadata, index_fingerprint
from megatron_ext.files.atomic import sync, write_atomically
from megatron_ext.preprocess.workers import Encoded

_CHUNK_ITEMS = 2**20


@dataclass
class Counts:
    tokens: int = 0
    sequences: int = 0
    documents: int = 0
    largest_id: int = 0


class CorpusWriter:
    """Appends tokens, sequence lengths and document bounds to a file each."""

    def __init__(self, stem: Path, dtype: type, counts: Counts) -> None:
        """Take up the files at `stem` where `counts` says they were, dropping anything later."""
        self.stem = stem
        self.dtype = np.dtype(dtype)
        self.counts = counts
        sizes = self.sizes(stem, dtype, counts)
        self._files = [path.open("ab") for path in sizes]
        for file, size in zip(self._files, sizes.values(), strict=True):
            file.truncate(size)

    @staticmethod
    def sizes(stem: Path, dtype: type, counts: Counts) -> dict[Path, int]:
        """The three work files, and the bytes that `counts` accounts for in each."""
        return {
            stem.with_suffix(".tokens"): counts.tokens * np.dtype(dtype).itemsize,
            stem.with_suffix(".lengths"): counts.sequences * 4,
            stem.with_suffix(".bounds"): counts.documents * 8,
        }

    def append(self, encoded: Encoded) -> None:
        counts = self.counts
        bounds = counts.sequences + encoded.sequences_per_document.cumsum()
        arrays = (encoded.tokens, encoded.sequence_lengths, bounds)
        for file, array in zip(self._files, arrays, strict=True):
            file.write(array.data)
        counts.tokens += len(encoded.tokens)
        counts.sequences += len(encoded.sequence_lengths)
        counts.documents += len(bounds)
        counts.largest_id = max(counts.largest_id, int(encoded.tokens.max(initial=0)))

    def sync(self) -> None:
        for file in self._files:
            file.flush()
            os.fsync(file.fileno())

    def close(self) -> None:
        for file in self._files:
            file.close()

    def publish(self, prefix: str, describe: Callable[[str], Metadata]) -> None:
        """Move the corpus to `prefix`. `describe` takes the fingerprint of the finished index."""
        self.sync()
        index = self._write_index()
        record = self.stem.with_suffix(".meta")
        write_atomically(record, describe(index_fingerprint(index)).to_bytes())
        # The index goes first and comes last: without it, nothing passes for a corpus.
        Path(f"{prefix}.idx").unlink(missing_ok=True)
        self.stem.with_suffix(".tokens").replace(f"{prefix}.bin")
        record.replace(f"{prefix}.meta.json")
        index.replace(f"{prefix}.idx")

    def _write_index(self) -> Path:
        """Megatron's layout: a header, then the sequences' lengths and offsets, then the bounds."""
        path = self.stem.with_suffix(".index")
        counts = self.counts
        code = DType.code_from_dtype(self.dtype.type)
        with path.open("wb") as file:
            file.write(
                INDEX_HEADER.pack(INDEX_MAGIC, 1, code, counts.sequences, counts.documents + 1)
            )
            for lengths in self._chunks(".lengths", np.int32):
                file.write(lengths.data)
            offset = 0
            for lengths in self._chunks(".lengths", np.int32):
                sizes = lengths.astype(np.int64) * self.dtype.itemsize
                file.write((offset + sizes.cumsum() - sizes).data)
                offset += int(sizes.sum())
            file.write(np.zeros(1, np.int64).data)
            for bounds in self._chunks(".bounds", np.int64):
                file.write(bounds.data)
        sync(path)
        return path

    def _chunks(self, suffix: str, dtype: type) -> Iterator[np.ndarray]:
        with self.stem.with_suffix(suffix).open("rb") as file:
            while file.tell() < os.fstat(file.fileno()).st_size:
                yield np.fromfile(file, dtype, _CHUNK_ITEMS)
