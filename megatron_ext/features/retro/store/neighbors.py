"""The neighbours of each sample: finding them, and serving them with it.

The build searches once for every chunk of every sample and stores rows of the database, so
training needs neither the index nor the embedder.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from megatron_ext.data.corpus import Corpus
from megatron_ext.features.retro.project import SPLITS, Project
from megatron_ext.features.retro.store.blocks import Arrays, changes_since_pin, read_array
from megatron_ext.features.retro.store.database import Database, fingerprint, merged_path
from megatron_ext.features.retro.store.samples import locate

if TYPE_CHECKING:
    from megatron_ext.features.retro.store.embedder import Embedder


def find_neighbors(
    blend: Any,
    database: Database,
    embedder: "Embedder",
    index: Any,
    searched: int,
    saved: int,
    chunks: range,
) -> Arrays:
    """One block of neighbours. `chunks` counts through all samples of the blend."""
    length = database.project.chunk_length
    per_sample = database.project.seq_length // length
    numbers = range(chunks.start // per_sample, (chunks.stop - 1) // per_sample + 1)
    samples = {number: locate(blend, number) for number in numbers}
    queries = []
    for chunk in chunks:
        tokens, _, _ = samples[chunk // per_sample]
        queries.append(tokens.reshape(-1, length)[chunk % per_sample])
    _, all_hits = index.search(embedder(queries), searched)

    neighbors = np.full((len(chunks), saved), -1, np.int64)
    for chunk, hits, kept in zip(chunks, all_hits, neighbors, strict=True):
        _, corpus, sequences = samples[chunk // per_sample]
        hits = hits[hits >= 0]
        corpora, places = database.rows[hits, :2].T
        # A hit in the sample's own document would show the model the text that it must predict.
        own = database.documents(corpus, sequences)
        others = hits[(corpora != corpus) | ~np.isin(database.documents(corpus, places), own)]
        kept[: len(others)] = others[:saved]
    return {"neighbors": neighbors}


def neighbor_blocks(project: Project, split: str) -> dict[range, Path]:
    name = project.neighbor_dirs.get(split)
    if not name:
        return {}
    paths = (project.folder / "query" / name).glob("[0-9]*-[0-9]*.hdf5")
    return {range(*map(int, path.stem.split("-"))): path for path in sorted(paths)}


def project_problems(project: Project, neighbors: int | None, verifies: bool) -> Iterator[str]:
    """Why the project cannot give a run this many neighbours, or without any, its samples."""
    for name, prefix in zip(project.data_path[1::2], project.prefixes, strict=True):
        retrieval = project.retrieval
        if retrieval and retrieval.fingerprints.get(name) != fingerprint(Corpus(prefix)):
            yield f"{prefix} has changed since {project.folder} was built. Build a new project."
    for split in SPLITS:
        searched = project.neighbor_dirs.get(split)
        if not searched:
            continue
        changes = changes_since_pin(project.folder / "query" / searched, project.samples_of(split))
        if changes:
            yield (
                f"{project.folder / 'config.json'} has changed since the neighbours were found: "
                f"{changes}. Undo that, or run retro build with the new values."
            )
            return
    if neighbors is None:
        return
    read_array(merged_path(project, "train"), "chunks")  # Raises if it is missing or damaged.
    per_sample = project.seq_length // project.chunk_length
    for split, count in zip(SPLITS, project.sample_counts, strict=True):
        blocks = neighbor_blocks(project, split)
        found = sum(map(len, blocks))
        if verifies and project.neighbor_dirs.get(split) and found != count * per_sample:
            yield (
                f"{project.folder} has neighbours for {found:,} of {count * per_sample:,} {split} "
                "chunks. Run retro build again, or pass --retro-no-verify-neighbor-count to pad."
            )
        if not blocks:
            continue
        saved = read_array(next(iter(blocks.values())), "neighbors").shape[1]
        if saved < neighbors:
            yield f"--retro-num-neighbors {neighbors}: {project.folder} stores only {saved}."
            return


class Repeated(torch.utils.data.Dataset):
    """The first `count` samples of a blend, over and over."""

    def __init__(self, blend: Any, count: int, length: int) -> None:
        self.blend = blend
        self.count = count
        self.length = length
        self.split = blend.split  # Megatron picks the batch size by it.

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.blend[index % self.count]


class StoredNeighbors:
    """For a sample's number, `[chunks, neighbours, retrieved length]` tokens."""

    def __init__(self, database: Database, split: str, neighbors: int, chunks: int) -> None:
        self.database = database
        self.neighbors = neighbors
        self.chunks = chunks
        blocks = neighbor_blocks(database.project, split)
        self.paths = {span.start: path for span, path in blocks.items()}

    def __call__(self, sample: int) -> np.ndarray:
        project = self.database.project
        per_sample = project.seq_length // project.chunk_length
        rows = np.full((per_sample, self.neighbors), -1)
        for chunk, row in enumerate(rows, sample * per_sample):
            place = chunk % project.block_size
            path = self.paths.get(chunk - place)
            if path is None:
                continue
            block = _block(path)
            if place < len(block):
                row[:] = block[place, : self.neighbors]
        return self.database.neighbors(rows, self.chunks)


@functools.lru_cache(maxsize=8)
def _block(path: Path) -> np.ndarray:
    return read_array(path, "neighbors")


class WithNeighbors(torch.utils.data.Dataset):
    """Samples with their neighbours, or, if `shuffled`, with another sample's as a control."""

    def __init__(self, samples: Repeated, neighbors: StoredNeighbors, shuffled: bool) -> None:
        self.samples = samples
        self.neighbors = neighbors
        self.split = samples.split
        self.shift = samples.count // 2 if shuffled else 0

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        tokens = self.neighbors((index + self.shift) % self.samples.count)
        return self.samples[index] | {"neighbor_tokens": torch.from_numpy(tokens)}


class WithMockNeighbors(torch.utils.data.Dataset):
    """Samples with random tokens for neighbours, for a run that has no project."""

    def __init__(self, samples: Any, shape: tuple[int, int, int], vocabulary: int) -> None:
        self.samples = samples
        self.shape = shape
        self.vocabulary = vocabulary
        self.split = samples.index_split

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        tokens = np.random.default_rng(index).integers(self.vocabulary, size=self.shape)
        return self.samples[index] | {"neighbor_tokens": torch.from_numpy(tokens)}
