"""A tokenized corpus on disk: Megatron's `.bin` and `.idx`, and our `.meta.json` beside them."""

import errno
import hashlib
import json
import os
import re
import struct
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import get_type_hints

import numpy as np

from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.errors import UsageError
from megatron_ext.files.text import read_text
from megatron_ext.files.versions import require_known_version

INDEX_MAGIC = b"MMIDIDX\0\0"
# The magic, the version, the dtype's code, and the numbers of sequences and of document bounds.
INDEX_HEADER = struct.Struct("<9sQBQQ")
# By code. Upstream has this table too, but `inspect` would wait seconds for its import.
INDEX_DTYPES = {1: "u1", 2: "i1", 3: "i2", 4: "i4", 5: "i8", 6: "f8", 7: "f4", 8: "u2"}
METADATA_VERSION = 1

_BLOCK_BYTES = 2**16
_BLOCK_ENTRIES = _BLOCK_BYTES // 8
_FINGERPRINT_BLOCKS = 64


@dataclass(frozen=True)
class Metadata:
    """How a corpus was made."""

    index_fingerprint: str
    """Ties this record to the index, which another tool may have rewritten since."""
    tokenizer_type: str
    tokenizer_files: dict[str, str]
    tokenizer_fingerprint: str | None
    vocab_size: int
    eod: int | None
    ends_documents_with_eod: bool
    largest_id: int
    skipped_records: int
    version: int = METADATA_VERSION

    def __post_init__(self) -> None:
        kinds = get_type_hints(Metadata) | {"tokenizer_files": dict}
        for name, kind in kinds.items():
            if not isinstance(getattr(self, name), kind):
                raise TypeError(name)
        if not all(isinstance(path, str) for path in self.tokenizer_files.values()):
            raise TypeError("tokenizer_files")

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode() + b"\n"


def without_suffix(prefix: str) -> str:
    """A prefix, given as it is or as one of its files."""
    is_prefix = os.path.exists(f"{prefix}.idx")
    return prefix if is_prefix else re.sub(r"\.(bin|idx|meta\.json)$", "", prefix)


def index_fingerprint(path: Path) -> str:
    """A digest of a small index, and of evenly spread blocks of a large one."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    stride = max(_BLOCK_BYTES, size // _FINGERPRINT_BLOCKS)
    with path.open("rb") as file:
        for start in range(0, size, stride):
            file.seek(start)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:32]


def _spread_blocks(entries: int) -> list[slice]:
    """All of a small array, and even samples of a large one. Neighbours share an entry."""
    stride = max(_BLOCK_ENTRIES, entries // _FINGERPRINT_BLOCKS)
    return [slice(start, start + _BLOCK_ENTRIES + 1) for start in range(0, entries, stride)]


class Corpus:
    """Opening a corpus proves that its two files are whole and belong together."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.bin = Path(f"{prefix}.bin")
        self.idx = Path(f"{prefix}.idx")
        try:
            self._require_files()
            self._map_index()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):  # No fault of this corpus.
                raise
            path = error.filename or prefix
            raise UsageError(f"cannot read {path}: {error.strerror}.") from error

    def _require_files(self) -> None:
        absent = [str(path) for path in (self.bin, self.idx) if not path.is_file()]
        if not absent:
            return
        place = Path(self.prefix)
        folder = place if place.is_dir() else place.parent
        near = sorted(path for path in folder.glob("*.idx") if str(path).startswith(str(place)))
        near = [path for path in near if path != self.idx]
        unfinished = [str(path.with_suffix("")) for path in place.parent.glob("*.partial")]
        hint = "megatron-ext preprocess writes them."
        if near:
            hint = f"Did you mean {near[0].with_suffix('')}?"
        elif str(place).startswith(tuple(unfinished)):
            hint = "Its preprocessing has not finished; the same command continues it."
        raise UsageError(f"no data at {self.prefix}: {' and '.join(absent)} not found. {hint}")

    def _map_index(self) -> None:
        with self.idx.open("rb") as file:
            header = file.read(INDEX_HEADER.size).ljust(INDEX_HEADER.size, b"\xff")
        magic, version, code, sequences, bounds = INDEX_HEADER.unpack(header)
        if magic != INDEX_MAGIC or version != 1 or code not in INDEX_DTYPES:
            raise self._damaged(f"{self.idx} is not a Megatron index")
        # After the header come each sequence's length, its place in the .bin, and the bounds.
        pointers_at = INDEX_HEADER.size + 4 * sequences
        bounds_at = pointers_at + 8 * sequences
        size = self.idx.stat().st_size
        needed = bounds_at + 8 * bounds
        if size < needed:
            raise self._damaged(f"{self.idx} has {size:,} of its {needed:,} bytes")
        index = np.memmap(self.idx, mode="r")
        self.dtype = np.dtype(INDEX_DTYPES[code])
        self.lengths = np.frombuffer(index, np.int32, sequences, INDEX_HEADER.size)
        self._pointers = np.frombuffer(index, np.int64, sequences, pointers_at)
        self.document_bounds = np.frombuffer(index, np.int64, bounds, bounds_at)
        if not self._adds_up():
            raise self._damaged(f"the entries of {self.idx} do not add up")
        self.tokens = self.tokens_before(sequences)
        size = self.bin.stat().st_size
        needed = self.tokens * self.dtype.itemsize
        if size != needed:
            raise self._damaged(f"{self.bin} has {size:,} bytes, and its index says {needed:,}")

    def _adds_up(self) -> bool:
        """Each sequence starts where the last ended, and documents cover them all in order."""
        bounds = self.document_bounds
        sequences = len(self.lengths)
        if not len(bounds) or bounds[0] or bounds[-1] != sequences or self._pointers[:1].any():
            return False
        for block in _spread_blocks(sequences):
            sizes = self.lengths[block].astype(np.int64) * self.dtype.itemsize
            if sizes.min() < 0 or (np.diff(self._pointers[block]) != sizes[:-1]).any():
                return False
        return all((np.diff(bounds[block]) >= 0).all() for block in _spread_blocks(len(bounds)))

    def _damaged(self, finding: str) -> UsageError:
        return UsageError(f"{finding}. It is damaged or incomplete: copy or preprocess it again.")

    @property
    def documents(self) -> int:
        return max(0, len(self.document_bounds) - 1)

    def tokens_before(self, sequence: int) -> int:
        if sequence == 0:
            return 0
        last = sequence - 1
        return int(self._pointers[last]) // self.dtype.itemsize + int(self.lengths[last])

    def token_range(self, span: tuple[float, float]) -> tuple[int, int]:
        """Where a split's share lies. Upstream splits by sequences, at the nearest whole one."""
        start, end = (self.tokens_before(round(edge * len(self.lengths))) for edge in span)
        return start, end

    def tokens_in(self, span: tuple[float, float] | None) -> int:
        """The size of a split's share. `None` is an empty split."""
        start, end = self.token_range(span or (0, 0))
        return end - start

    def mapped(self) -> np.ndarray:
        """All tokens, read as they are used."""
        return np.memmap(self.bin, self.dtype, "r") if self.tokens else np.empty(0, self.dtype)

    def document_starts(self, first: int, count: int) -> np.ndarray:
        """In tokens. The corpus's end counts as the start of one more document."""
        sequences = self.document_bounds[first : first + count]
        inside = sequences < len(self.lengths)
        starts = np.full(len(sequences), self.tokens, np.int64)
        starts[inside] = self._pointers[sequences[inside]] // self.dtype.itemsize
        return starts

    def read(self, start: int, count: int) -> np.ndarray:
        return np.fromfile(self.bin, self.dtype, count, offset=start * self.dtype.itemsize)

    def id_range(self, budget_bytes: int) -> tuple[int, int]:
        """The smallest and largest id, among all if the budget allows, or else in even samples."""
        block = _BLOCK_BYTES // self.dtype.itemsize
        stride = max(block, self.tokens // max(1, budget_bytes // _BLOCK_BYTES))
        smallest = 0
        largest = self.metadata.largest_id if self.metadata else 0
        for start in range(0, self.tokens, stride):
            ids = self.read(start, block)
            smallest = min(smallest, int(ids.min()))
            largest = max(largest, int(ids.max()))
        return smallest, largest

    @cached_property
    def metadata(self) -> Metadata | None:
        """`None` for a corpus that another tool wrote, or wrote over."""
        path = Path(f"{self.prefix}.meta.json")
        if not path.exists():
            return None
        try:
            fields = json.loads(read_text(path))
            require_known_version(fields["version"], METADATA_VERSION, path)
            metadata = Metadata(**fields)
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{path} is damaged. Delete it, or preprocess again.") from error
        return metadata if metadata.index_fingerprint == index_fingerprint(self.idx) else None


def has_other_tokenizer(corpus: Corpus, tokenizer: Tokenizer) -> bool:
    made = corpus.metadata
    if made is None or made.tokenizer_fingerprint is None or not tokenizer.reads_text:
        return False
    return tokenizer.fingerprint(made.largest_id) != made.tokenizer_fingerprint
