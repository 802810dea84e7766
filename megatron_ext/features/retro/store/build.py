"""The stages of a build, from corpora to a project that training can read.

Each stage leaves files and skips those that exist, so running a stopped build again continues it.
"""

import dataclasses
import functools
import hashlib
import os
import tempfile
from collections.abc import Collection
from dataclasses import dataclass

import torch
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig

from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.errors import UsageError
from megatron_ext.features.retro.project import PROJECT_VERSION, SPLITS, Project, Retrieval
from megatron_ext.features.retro.store.blocks import BuildRanks, blocks_of, pin
from megatron_ext.features.retro.store.database import (
    Database,
    build_database,
    fingerprint,
    is_merged,
)
from megatron_ext.features.retro.store.embedder import Embedder
from megatron_ext.features.retro.store.index import IndexBuild, new_index
from megatron_ext.features.retro.store.inputs import BuildInputs
from megatron_ext.features.retro.store.neighbors import find_neighbors
from megatron_ext.features.retro.store.options import IndexOptions
from megatron_ext.features.retro.store.samples import build_samples
from megatron_ext.files.atomic import write_atomically

STAGES = ("db-build", "index-train", "index-add", "query-neighbors")


@dataclass(frozen=True)
class Outcome:
    chunks: int
    index: str
    embedded: int
    """The chunks that this rank has embedded."""
    idle: list[str]
    """The options that this kind of index has no use for."""
    recall: float | None = None


def build(
    inputs: BuildInputs,
    options: IndexOptions,
    stages: Collection[str],
    ranks: BuildRanks,
    device: torch.device,
) -> Outcome:
    project = inputs.project()
    tokenizer = inputs.tokenizer
    name = options.retro_embedder
    if os.path.isdir(name):
        name = os.path.abspath(name)
    length = options.retro_bert_max_chunk_length
    embedder = Embedder(name, tokenizer, device, length, options.retro_bert_batch_size)
    new_index(options.retro_index_str or "Flat", embedder.width)  # Refused before any work is done.
    fingerprints = {prefix: fingerprint(corpus) for prefix, corpus in inputs.corpora.items()}
    assert tokenizer.eod is not None
    if ranks.rank == 0:
        assert inputs.spans[0] is not None
        settings = {
            "version": PROJECT_VERSION,
            "the data": fingerprints,
            "the corpora's order": list(fingerprints),
            "the tokenizer": _tokenizer_fingerprint(tokenizer),
            "the end of a document": tokenizer.eod,
            "the training share": list(inputs.spans[0]),
            "--chunk-length": project.chunk_length,
            "--retro-embedder": name,
            "--retro-bert-max-chunk-length": length,
        }
        pin(project.folder / "db", settings)
        inputs.gather()
    ranks.wait()

    if "db-build" in stages:
        build_database(project, embedder, inputs.options.retro_doc_block_size, ranks)
    _require_stage(is_merged(project), "db-build")
    database = Database(project, tokenizer.eod)
    if not len(database):
        raise UsageError("the training data has no text that the embedder can read.")
    index = IndexBuild(database, embedder, options, ranks)
    if "index-train" in stages:
        index.train()
    if "index-add" in stages:
        _require_stage(index.empty.exists(), "index-train")
        index.add()
    if "query-neighbors" not in stages:
        return Outcome(len(database), index.description, embedder.embedded, index.idle)

    _require_stage(index.added.exists(), "index-add")
    retrieval = Retrieval(
        embedder=name,
        max_embedded_length=length,
        index_file=str(index.added.relative_to(project.folder)),
        nprobe=index.nprobe,
        ef_search=options.retro_query_ef_search,
        fingerprints=fingerprints,
        eod=tokenizer.eod,
        vocab_size=tokenizer.vocab_size,
    )
    recall = _query(dataclasses.replace(project, retrieval=retrieval), index, ranks)
    return Outcome(len(database), index.description, embedder.embedded, index.idle, recall)


def _tokenizer_fingerprint(tokenizer: Tokenizer) -> str:
    return tokenizer.fingerprint(tokenizer.vocab_size - 1)[:16] if tokenizer.reads_text else "ids"


def _require_stage(is_done: bool, stage: str) -> None:
    if not is_done:
        raise UsageError(f"the stage {stage} has not finished. Add it to --retro-tasks.")


def _query(project: Project, build: IndexBuild, ranks: BuildRanks) -> float | None:
    """Writes config.json, which marks the project as complete. Returns the index's recall."""
    index = build.opened()
    options = build.options
    depths = (options.retro_query_num_neighbors_query, options.retro_query_num_neighbors_save)
    search = (build.added.relative_to(project.folder).as_posix(), build.search_settings, depths)
    folders: dict[str, str | None] = dict.fromkeys(SPLITS)
    with tempfile.TemporaryDirectory() as cache:
        config = GPTDatasetConfig(
            random_seed=project.seed,
            sequence_length=project.seq_length,
            blend=(project.prefixes, project.weights),
            split=project.split,
            path_to_cache=cache,
            tokenizer=build.embedder.gpt_tokenizer,
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
        )
        blends = build_samples(project, config)
        for split, blend, count in zip(SPLITS, blends, project.sample_counts, strict=True):
            if blend is None:
                continue
            # Other samples or another search get a folder of their own. The rest is reused.
            identity = repr((project.samples_of(split), search)).encode()
            digest = hashlib.md5(identity, usedforsecurity=False).hexdigest()
            folder = project.folder / "query" / f"{split}_{digest}"
            folders[split] = folder.name
            if ranks.rank == 0 and not ranks.validates:
                pin(folder, project.samples_of(split))
            ranks.wait()
            chunks = count * project.seq_length // project.chunk_length
            blocks = blocks_of(folder, chunks, project.block_size)
            find = functools.partial(
                find_neighbors, blend, build.database, build.embedder, index, *depths
            )
            ranks.compute_blocks(f"neighbours for {split}", blocks, find)
    if ranks.rank == 0 and not ranks.validates:
        complete = dataclasses.replace(project, neighbor_dirs=folders)
        write_atomically(project.folder / "config.json", complete.to_bytes())
    return build.recall(index)
