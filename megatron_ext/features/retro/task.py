"""Retro's part in a run: its config, its datasets, and its start from a GPT."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import unwrap_model
from megatron.training.config import PretrainConfigContainer

from megatron_ext.arguments.options import RetroOptions
from megatron_ext.features.retro.config import RetroConfig, changed
from megatron_ext.features.retro.project import SPLITS, read_project
from megatron_ext.features.retro.store import neighbors
from megatron_ext.features.retro.store.database import Database
from megatron_ext.features.retro.store.samples import build_samples


def retro_config(transformer: TransformerConfig, args: Namespace) -> RetroConfig:
    same = vars(RetroOptions.from_args(args)).keys() & RetroConfig.__dataclass_fields__.keys()
    values = {name: getattr(args, name) for name in same}
    values["retro_encoder_num_layers"] = args.retro_encoder_layers
    values["retro_split_preprocessing"] = args.split or "1"
    if not args.mock_data:
        project = read_project(args.retro_project_dir)
        values["retro_block_size"] = project.block_size
        values["retro_neighbor_dirs"] = project.neighbor_dirs
    return changed(transformer, RetroConfig, **values)


def project_datasets(config: PretrainConfigContainer, options: RetroOptions) -> Callable[..., Any]:
    def provide(sample_counts: Any) -> list[Any]:
        assert options.retro_project_dir
        project, dataset = read_project(options.retro_project_dir), config.data.dataset
        here = parallel_state.get_tensor_model_parallel_rank() == 0
        blends = build_samples(project, dataset, lambda: here)
        is_cyclic = config.data.dataloader.dataloader_type == "cyclic"
        datasets: list[Any] = [
            blend and neighbors.Repeated(blend, count, count if is_cyclic else max(count, needed))
            for blend, count, needed in zip(
                blends, project.sample_counts, sample_counts, strict=True
            )
        ]
        if not (options.retro_add_retriever and here):
            return datasets
        database = Database(project, dataset.tokenizer.eod)
        sizes = options.retro_num_neighbors, options.retro_num_retrieved_chunks
        return [
            samples
            and neighbors.WithNeighbors(
                samples,
                neighbors.StoredNeighbors(database, split, *sizes),
                options.retro_shuffle_neighbors,
            )
            for split, samples in zip(SPLITS, datasets, strict=True)
        ]

    provide.is_distributed = True  # type: ignore[attr-defined]
    return provide


def with_mock_neighbors(
    provider: Callable[..., Any], config: PretrainConfigContainer
) -> Callable[..., Any]:
    def provide(sample_counts: Any) -> list[Any]:
        retro, dataset = config.model.transformer, config.data.dataset
        chunks = dataset.sequence_length // retro.retro_chunk_length
        shape = chunks, retro.retro_num_neighbors, retro.retro_retrieved_length
        return [
            samples and neighbors.WithMockNeighbors(samples, shape, dataset.tokenizer.vocab_size)
            for samples in provider(sample_counts)
        ]

    provide.is_distributed = True  # type: ignore[attr-defined]
    return provide


def load_gpt_into_retro(load: Callable[..., Any], chunks: Any, *args: Any, **options: Any) -> Any:
    """In place of upstream's `load_checkpoint`, which it is given."""
    (model,) = unwrap_model(chunks)
    model.mute_retrieval()
    model.keyed_like_gpt = True
    try:
        return load(chunks, *args, **options | {"strict": False})
    finally:
        model.keyed_like_gpt = False
