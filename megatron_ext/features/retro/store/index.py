"""The Faiss index: choosing, training, filling and opening it, and measuring its recall."""

import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ext.errors import UsageError, require
from megatron_ext.features.retro.store.blocks import (
    Arrays,
    BuildRanks,
    blocks_of,
    pin,
    read_array,
    unreadable,
    write_arrays,
)
from megatron_ext.features.retro.store.database import Database, merged_path, write_sample
from megatron_ext.features.retro.store.embedder import Embedder
from megatron_ext.features.retro.store.options import IndexOptions
from megatron_ext.files.atomic import replacing

RECALL_DEPTH = 10
_PROBES = 256
_POINTS_PER_LIST = 40
_POINTS_FOR_CODES = 10000


def _faiss() -> Any:
    return require("faiss", "Retro's index", "retro")


def choose_index(chunks: int, width: int) -> str:
    """A Faiss factory string: exact search while that is cheap, then ever smaller codes."""
    lists = 2 ** round(math.log2(2 * math.sqrt(max(chunks, 1))))
    if chunks <= 100_000:
        return "Flat"
    if chunks <= 5_000_000 or width < 128:
        return f"IVF{lists},SQ8"
    return f"OPQ64_128,IVF{lists}_HNSW32,PQ64"


def new_index(description: str, width: int) -> Any:
    if "IDMap" in description:
        raise UsageError(f"--retro-index-str {description}: ids are rows here. Leave IDMap out.")
    try:
        return _faiss().index_factory(width, description)
    except RuntimeError as error:
        raise UsageError(f"--retro-index-str {description}: Faiss cannot build it.") from error


def open_index(path: Path, nprobe: int = 1, ef_search: int = 16) -> Any:
    faiss = _faiss()
    try:
        index = faiss.read_index(str(path))
    except RuntimeError as error:
        raise unreadable(path) from error
    lists = faiss.try_extract_index_ivf(index)
    if lists:
        lists.nprobe = min(nprobe, lists.nlist)
    graph = _graph_of(index)
    if graph:
        graph.efSearch = ef_search
    return index


def _graph_of(index: Any) -> Any:
    """The HNSW graph that a search walks, if there is one."""
    faiss = _faiss()
    lists = faiss.try_extract_index_ivf(index)
    if lists:
        index = faiss.downcast_index(lists.quantizer)
    while isinstance(index, faiss.IndexPreTransform | faiss.IndexRefine):
        is_refined = isinstance(index, faiss.IndexRefine)
        index = faiss.downcast_index(index.base_index if is_refined else index.index)
    return getattr(index, "hnsw", None)


def _save(index: Any, path: Path) -> None:
    with replacing(path) as draft:
        _faiss().write_index(index, str(draft))


def _lists_of(index: Any) -> Any:
    """The inverted lists, if they are all that the index stores: its codes can then be added."""
    faiss = _faiss()
    inner = faiss.downcast_index(index.index) if type(index) is faiss.IndexPreTransform else index
    kinds = (faiss.IndexIVFFlat, faiss.IndexIVFPQ, faiss.IndexIVFScalarQuantizer)
    return inner if type(inner) in kinds else None


class IndexBuild:
    """One index's settings and files, and the two stages that make it: `train` and `add`."""

    def __init__(
        self, database: Database, embedder: Embedder, options: IndexOptions, ranks: BuildRanks
    ) -> None:
        self.database = database
        self.embedder = embedder
        self.options = options
        self.ranks = ranks
        self.description = options.retro_index_str or choose_index(len(database), embedder.width)
        self.untrained = new_index(self.description, embedder.width)
        lists = _faiss().try_extract_index_ivf(self.untrained)
        self.lists = lists.nlist if lists else 1
        self.nprobe = options.retro_query_nprobe or min(max(16, self.lists // 16), 1024)
        usual = max(_POINTS_PER_LIST * self.lists, _POINTS_FOR_CODES)
        self.sample_size = min(options.retro_index_ntrain or usual, len(database))

        # Each kind of index has a use for only some of the options.
        uses = {
            "retro_query_nprobe": lists,
            "retro_query_ef_search": _graph_of(self.untrained),
            "retro_index_ntrain": not self.untrained.is_trained,
            "retro_index_train_load_fraction": not self.untrained.is_trained,
        }
        self.idle = [dest for dest, use in uses.items() if not use]
        search = {
            "retro_query_nprobe": min(self.nprobe, self.lists),
            "retro_query_ef_search": options.retro_query_ef_search,
        }
        self.search_settings = {dest: value for dest, value in search.items() if uses[dest]}

        self.root = database.project.folder / "index"
        self.folder = self.root / options.retro_index_type / self.description
        trained = f"{options.retro_index_train_load_fraction:.3f}"
        added = f"{trained}_{options.retro_index_add_load_fraction:.3f}"
        self.empty = self.folder / f"empty_{trained}.faissindex"
        self.added = self.folder / f"added_{added}.faissindex"
        self.exact = self.folder / f"exact_{added}.hdf5"
        self.codes = self.folder / "add_codes" / added
        self.sample_vectors = self.root / "train_emb" / "blocks" / str(self.sample_size)

    def _blocks(self, folder: Path, total: int) -> dict[Path, range]:
        return blocks_of(folder, total, self.database.project.block_size)

    def train(self) -> None:
        ranks = self.ranks
        project = self.database.project
        used = math.ceil(self.sample_size * self.options.retro_index_train_load_fraction)
        if used < self.lists:
            raise UsageError(f"{self.description} cannot be trained on only {used} chunks.")
        if ranks.rank == 0:
            pin(self.folder, {"--retro-index-ntrain": self.sample_size})
        is_done = self.empty.exists()
        ranks.wait()  # All ranks must have looked before rank 0 writes it.
        if is_done and not ranks.validates:
            return
        ranks.on_first_rank(self.empty, lambda: write_sample(self.database, self.sample_size))
        blocks = self._blocks(self.sample_vectors, 0 if self.untrained.is_trained else used)
        if blocks and merged_path(project, "sampled").exists():
            sample = Database(project, self.database.eod, "sampled")
            ranks.compute_blocks(
                "training the index", blocks, lambda span: {"data": self._embed(sample, span)}
            )
        ranks.on_first_rank(self.empty, lambda: self._train_on(list(blocks)))

    def _embed(self, database: Database, rows: Any) -> np.ndarray:
        return self.embedder([database.chunk(row) for row in rows])

    def _train_on(self, blocks: list[Path]) -> None:
        if blocks:
            try:
                self.untrained.train(np.concatenate([read_array(path, "data") for path in blocks]))
            except RuntimeError as error:
                reason = str(error).rpartition("failed: ")[2]
                raise UsageError(f"Faiss cannot train {self.description}: {reason}") from error
        _save(self.untrained, self.empty)
        if self.options.retro_index_delete_training_embeddings:
            shutil.rmtree(self.root / "train_emb", ignore_errors=True)

    def add(self) -> None:
        is_done = self.added.exists()
        self.ranks.wait()
        if is_done and not self.ranks.validates:
            return
        index = open_index(self.empty)
        probes = self._probes()
        total = math.ceil(len(self.database) * self.options.retro_index_add_load_fraction)
        blocks = self._blocks(self.codes, total)

        def encode(rows: range) -> Arrays:
            vectors = self._embed(self.database, rows)
            distances, nearest = _faiss().knn(probes, vectors, RECALL_DEPTH)
            data = index.sa_encode(vectors) if _lists_of(index) else vectors
            return {"data": data, "distances": distances, "nearest": nearest + rows.start}

        self.ranks.compute_blocks("filling the index", blocks, encode)
        self.ranks.on_first_rank(self.added, lambda: self._merge(index, probes, blocks))

    def _probes(self) -> np.ndarray:
        """Queries whose exact neighbours are found on the way, to measure recall with."""
        held_out = Database(self.database.project, self.database.eod, "valid")
        source = held_out if len(held_out) else self.database
        return self._embed(source, range(0, len(source), math.ceil(len(source) / _PROBES)))

    def _merge(self, index: Any, probes: np.ndarray, blocks: dict[Path, range]) -> None:
        best = _faiss().ResultHeap(len(probes), RECALL_DEPTH)
        lists = _lists_of(index)
        for path, rows in blocks.items():
            data = np.array(read_array(path, "data"))
            if lists:
                lists.add_sa_codes(data, np.arange(rows.start, rows.stop))
                index.ntotal = lists.ntotal
            else:
                self._add(index, data)
            distances = np.array(read_array(path, "distances"))
            nearest = np.array(read_array(path, "nearest"))
            best.add_result(distances, nearest)
        best.finalize()
        write_arrays(self.exact, {"probes": probes, "nearest": best.I})
        _save(index, self.added)
        if self.options.retro_index_delete_added_codes:
            shutil.rmtree(self.codes.parent, ignore_errors=True)

    def _add(self, index: Any, vectors: np.ndarray) -> None:
        try:
            index.add(vectors)
        except RuntimeError as error:
            reason = str(error).rpartition("failed: ")[2]
            raise UsageError(f"Faiss cannot fill {self.description}: {reason}") from error

    def opened(self) -> Any:
        return open_index(self.added, self.nprobe, self.options.retro_query_ef_search)

    def recall(self, index: Any) -> float | None:
        """The share of the exact nearest neighbours that a search for as many finds."""
        if not self.exact.exists():
            return None
        found = index.search(np.array(read_array(self.exact, "probes")), RECALL_DEPTH)[1]
        exact = read_array(self.exact, "nearest")
        return float((found[:, None] == exact[:, :, None]).any(axis=2).mean())
