"""A Retro run's datasets: the project's samples, each with its neighbours."""

from typing import Any

from megatron.core import parallel_state
from megatron.training.config import PretrainConfigContainer

from megatron_ext.features.retro.options import RetroOptions
from megatron_ext.features.retro.project import SPLITS, read_project
from megatron_ext.features.retro.store import neighbors
from megatron_ext.features.retro.store.database import Database
from megatron_ext.features.retro.store.samples import build_samples


def project_datasets(
    config: PretrainConfigContainer, options: RetroOptions, counts: Any
) -> list[Any]:
    assert options.retro_project_dir
    project = read_project(options.retro_project_dir)
    is_reader = parallel_state.get_tensor_model_parallel_rank() == 0
    is_cyclic = config.data.dataloader.dataloader_type == "cyclic"
    blends = build_samples(project, config.data.dataset, lambda: is_reader)
    datasets: list[Any] = [
        blend and neighbors.Repeated(blend, held, held if is_cyclic else max(held, needed))
        for blend, held, needed in zip(blends, project.sample_counts, counts, strict=True)
    ]
    if not (options.retro_add_retriever and is_reader):
        return datasets

    database = Database(project, config.data.dataset.tokenizer.eod)

    def with_neighbors(split: str, samples: Any) -> Any:
        stored = neighbors.StoredNeighbors(
            database, split, options.retro_num_neighbors, options.retro_num_retrieved_chunks
        )
        return neighbors.WithNeighbors(samples, stored, options.retro_shuffle_neighbors)

    pairs = zip(SPLITS, datasets, strict=True)
    return [samples and with_neighbors(split, samples) for split, samples in pairs]


def with_mock_neighbors(config: PretrainConfigContainer, datasets: Any) -> list[Any]:
    shape = neighbors_shape(config)
    vocabulary = config.data.dataset.tokenizer.vocab_size
    return [each and neighbors.WithMockNeighbors(each, shape, vocabulary) for each in datasets]


def neighbors_shape(config: PretrainConfigContainer) -> tuple[int, int, int]:
    """For one sample: its chunks, the neighbours of each, and the tokens in each of those."""
    retro = config.model.transformer
    chunks = config.data.dataset.sequence_length // retro.retro_chunk_length
    return chunks, retro.retro_num_neighbors, retro.retro_retrieved_length
