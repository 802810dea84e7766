"""A project's samples, which are the same for the build, for Retro and for its GPT baseline."""

from collections.abc import Callable
from typing import Any

import numpy as np
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

from megatron_ext.data.datasets import GuardedBuilder
from megatron_ext.features.retro.project import Project


def build_samples(
    project: Project, config: GPTDatasetConfig, here: Callable[[], bool] = lambda: True
) -> list[Any]:
    """A blend for each split, or `None`. Their order depends on the project's sample counts."""
    counts = project.sample_counts
    builder = GuardedBuilder(GPTDataset, [max(1, count) for count in counts], here, config)
    return [blend if count else None for blend, count in zip(builder.build(), counts, strict=True)]


def locate(blend: Any, index: int) -> tuple[np.ndarray, int, np.ndarray]:
    """A sample's input tokens, its corpus, and the sequences of that corpus that it draws on."""
    corpus = int(blend.dataset_index[index])
    part = blend.datasets[corpus]
    place = int(blend.dataset_sample_index[index]) % part._built_samples
    tokens, sequences, _ = part._query_document_sample_shuffle_indices(place)
    return tokens[: blend.config.sequence_length].clip(min=0), corpus, sequences
