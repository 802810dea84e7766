"""The chunk database: the corpora cut into the chunks that a sample can retrieve.

It stores places, not tokens, in megatron-core 0.15's layout. A row is a corpus, one of its
sequences, a start, an end, and the chunk's length in the embedder's tokens.
"""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from megatron_ext.data.blends import split_spans
from megatron_ext.data.corpus import Corpus, index_fingerprint
from megatron_ext.features.retro.project import Project
from megatron_ext.features.retro.store.blocks import (
    Arrays,
    BuildRanks,
    blocks_of,
    creating,
    read_array,
)
from megatron_ext.files.atomic import write_atomically
from megatron_ext.files.text import read_text

if TYPE_CHECKING:
    from megatron_ext.features.retro.store.embedder import Embedder

_SEQUENCES_AT_ONCE = 256


def fingerprint(corpus: Corpus) -> str:
    return index_fingerprint(corpus.idx)[:16] + index_fingerprint(corpus.bin)[:16]


def merged_path(project: Project, part: str) -> Path:
    return project.folder / "db" / "merged" / f"{part}.hdf5"


class Database:
    """One part of the merged database: "train", "valid" or "sampled"."""

    def __init__(self, project: Project, eod: int, part: str = "train") -> None:
        self.project = project
        self.eod = eod
        self.part = part
        self.corpora = [Corpus(prefix) for prefix in project.prefixes]
        self.streams = [corpus.mapped() for corpus in self.corpora]
        self.rows = read_array(merged_path(project, part), "chunks")

    def __reduce__(self) -> tuple[Any, ...]:
        """A data loader's worker maps the files again, and is not sent their content."""
        return Database, (self.project, self.eod, self.part)

    def __len__(self) -> int:
        return len(self.rows)

    def chunk(self, row: int) -> np.ndarray:
        corpus, sequence, start, end = self.rows[row, :4].tolist()
        first = self.corpora[corpus].tokens_before(sequence)
        return self.streams[corpus][first + start : first + end]

    def neighbors(self, rows: np.ndarray, chunks: int) -> np.ndarray:
        """Each row with its continuation. Row -1, and all beyond a document's end, is padding."""
        length = self.project.chunk_length
        tokens = np.full((rows.size, chunks * length), self.eod, np.int64)
        for neighbor, row in zip(tokens, rows.flatten().tolist(), strict=True):
            if row < 0:
                continue
            for step in range(min(chunks, len(self) - row)):
                in_same_sequence = (self.rows[row + step, :2] == self.rows[row, :2]).all()
                if not in_same_sequence:
                    break
                chunk = self.chunk(row + step)
                neighbor[step * length : step * length + len(chunk)] = chunk
        return tokens.reshape(*rows.shape, chunks * length)

    def documents(self, corpus: int, sequences: np.ndarray) -> np.ndarray:
        """A corpus that was split into sentences has several sequences in a document."""
        bounds = self.corpora[corpus].document_bounds
        return np.searchsorted(bounds, sequences.astype(np.int64), side="right") - 1


def build_database(
    project: Project, embedder: "Embedder", block_size: int, ranks: BuildRanks
) -> None:
    blocks = []
    for name, prefix in zip(project.data_path[1::2], project.prefixes, strict=True):
        corpus = Corpus(prefix)
        folder = project.folder / "db" / "individual" / name.lstrip("/")
        blocks.append(blocks_of(folder, len(corpus.lengths), block_size))
        cut = functools.partial(_cut, corpus, project.chunk_length, embedder)
        ranks.compute_blocks(f"chunks of {name}", blocks[-1], cut)
    missing = (path for path in _merged_files(project) if not path.exists())
    ranks.on_first_rank(next(missing, _infos_path(project)), lambda: _merge(project, blocks))


def _merged_files(project: Project) -> list[Path]:
    return [merged_path(project, "train"), merged_path(project, "valid"), _infos_path(project)]


def is_merged(project: Project) -> bool:
    return all(path.exists() for path in _merged_files(project))


def _cut(corpus: Corpus, length: int, embedder: "Embedder", sequences: range) -> Arrays:
    """One block's chunks. Those in which the embedder finds no token are invalid."""
    stream = corpus.mapped()
    parts = []
    for first in range(0, len(sequences), _SEQUENCES_AT_ONCE):
        places = []
        chunks = []
        for sequence in sequences[first : first + _SEQUENCES_AT_ONCE]:
            tokens = stream[corpus.tokens_before(sequence) : corpus.tokens_before(sequence + 1)]
            if len(tokens) and tokens[-1] == embedder.gpt_tokenizer.eod:
                tokens = tokens[:-1]
            for start in range(0, len(tokens), length):
                end = min(start + length, len(tokens))
                places.append((sequence, start, end))
                chunks.append(tokens[start:end])
        parts.append(np.column_stack([np.reshape(places, (-1, 3)), embedder.lengths(chunks)]))
    rows = np.concatenate(parts).astype(np.uint32)
    valid = rows[rows[:, 3] > 0]
    totals = np.searchsorted(valid[:, 0], sequences, side="right")
    return {
        "chunks_valid": valid,
        "chunks_invalid": rows[rows[:, 3] == 0],
        "doc_offsets": np.column_stack([sequences, totals]).astype(np.uint64),
    }


def _infos_path(project: Project) -> Path:
    return project.folder / "db" / "indexed_dataset_infos.json"


def _merge(project: Project, blocks: list[dict[Path, range]]) -> None:
    """Join the blocks of all corpora into the training and the held-out part."""
    _, share = split_spans(project.split)[0] or (0, 0)
    sizes = [sum(map(len, each.values())) for each in blocks]
    # Rounded as Megatron's datasets round, so that no held-out sequence can be retrieved.
    trained = [round(share * size) for size in sizes]

    def rows_of_corpus(part: str, number: int) -> Iterator[np.ndarray]:
        for path in blocks[number]:
            block = read_array(path, "chunks_valid")
            is_trained = block[:, 0] < trained[number]
            block = block[is_trained if part == "train" else ~is_trained]
            yield np.insert(block, 0, number, axis=1)

    def rows(part: str) -> Iterator[np.ndarray]:
        for number in range(len(blocks)):
            yield from rows_of_corpus(part, number)

    def offsets() -> Iterator[np.ndarray]:
        before = 0
        for number, paths in enumerate(blocks):
            for path in paths:
                block = np.array(read_array(path, "doc_offsets"))
                block = block[block[:, 0] < trained[number]]
                block[:, 1] += np.uint64(before)
                if len(block):
                    before = int(block[-1, 1])
                yield np.insert(block, 0, number, axis=1)

    infos = []
    for number, weight in enumerate(project.weights):
        training = sum(map(len, rows_of_corpus("train", number)))
        held_out = sum(map(len, rows_of_corpus("valid", number)))
        invalid = sum(len(read_array(path, "chunks_invalid")) for path in blocks[number])
        info = {
            "ratio": weight,
            "prefix": project.data_path[2 * number + 1],
            "n_docs": sizes[number],
            "n_docs_train": trained[number],
            "n_chunks": training + held_out,
            "n_chunks_train": training,
            "n_chunks_invalid": invalid,
            "n_chunks_sampled": 0,
        }
        infos.append(info)
    for part in ("train", "valid"):
        with creating(merged_path(project, part)) as file:
            _write_chunks(file, sum(map(len, rows(part))), rows(part))
            if part == "train":
                _fill(file.create_dataset("doc_offsets", (sum(trained), 3), np.uint64), offsets())
    write_atomically(_infos_path(project), json.dumps(infos, indent=4).encode())


def _write_chunks(file: Any, count: int, parts: Iterator[np.ndarray]) -> None:
    _fill(file.create_dataset("chunks", (count, 5), np.uint32), parts)
    file.create_dataset("n_written", data=np.array([count], np.uint64))


def _fill(array: Any, parts: Iterator[np.ndarray]) -> None:
    start = 0
    for part in parts:
        array[start : start + len(part)] = part
        start += len(part)


def write_sample(database: Database, count: int) -> None:
    """The chunks that an index is trained on, spread evenly over the database."""
    project = database.project
    sample = database.rows[np.linspace(0, len(database) - 1, count).astype(np.int64)]
    infos = json.loads(read_text(_infos_path(project)))
    for number, info in enumerate(infos):
        info["n_chunks_sampled"] = int((sample[:, 0] == number).sum())
    write_atomically(_infos_path(project), json.dumps(infos, indent=4).encode())
    with creating(merged_path(project, "sampled")) as file:
        _write_chunks(file, count, iter([sample]))
