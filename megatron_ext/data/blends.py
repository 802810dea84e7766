"""Which corpora a run draws on, and how much of each."""

import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from megatron.core.datasets import blended_megatron_dataset_config as upstream
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig
from megatron.core.datasets.utils import get_blend_from_list

from megatron_ext.data.corpus import Corpus, without_suffix
from megatron_ext.errors import UsageError

Blend = tuple[list[str], list[float] | None]
SPLITS = ("training", "validation", "test")


@dataclass(frozen=True)
class Share:
    """What one split takes from one corpus."""

    split: str
    prefix: str
    available: int
    """Tokens in this split's part of the corpus."""
    tokens: int
    """Tokens that the run will draw."""

    @property
    def epochs(self) -> float:
        return self.tokens / self.available


def split_spans(split: str) -> list[tuple[float, float] | None]:
    """Where each split of `--split` starts and ends, from 0 to 1. An empty one is `None`."""
    return upstream.convert_split_vector_to_split_matrix(upstream.parse_and_normalize_split(split))


def blend_by_split(dataset: GPTDatasetConfig) -> list[Blend | None]:
    if dataset.blend:
        return [dataset.blend] * len(SPLITS)
    return dataset.blend_per_split or [None] * len(SPLITS)


def blends_of(dataset: GPTDatasetConfig) -> list[Blend]:
    return [blend for blend in [dataset.blend, *(dataset.blend_per_split or [])] if blend]


def prefixes_of(dataset: GPTDatasetConfig) -> list[str]:
    return list(dict.fromkeys(prefix for prefixes, _ in blends_of(dataset) for prefix in prefixes))


def from_words(words: list[str]) -> Blend:
    try:
        return get_blend_from_list(words)
    except AssertionError:  # Only some of the places of weights hold numbers.
        return words, None


def tidy(blend: Blend, notices: list[str]) -> Blend:
    """The blend without file suffixes, and without corpora of weight 0, which upstream trips on."""
    paths, weights = blend
    prefixes = [without_suffix(path) for path in paths]
    for prefix in prefixes:
        if is_weight(prefix):
            raise UsageError(
                f"the blend has a weight, {prefix}, but not one before every prefix. "
                "Write WEIGHT PREFIX WEIGHT PREFIX, or prefixes alone."
            )
        if is_weight(prefix.partition(" ")[0]) and not os.path.exists(f"{prefix}.idx"):
            raise UsageError(f"the blend {prefix!r} is one word. Leave out the quotes around it.")
    if weights is None:
        return prefixes, None
    if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise UsageError(f"a blend's weights must be 0 or more, and not all 0: {weights}.")
    for prefix, weight in zip(prefixes, weights, strict=True):
        if not weight:
            notices.append(f"{prefix} has weight 0, and is left out.")
    return list(itertools.compress(prefixes, weights)), [weight for weight in weights if weight]


def is_weight(word: str) -> bool:
    is_number = re.fullmatch(r"-?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?,?", word)
    return bool(is_number) and not os.path.exists(f"{word}.idx")


def weigh_by_size(dataset: GPTDatasetConfig) -> None:
    """Without weights, upstream ends a blend of several corpora after one pass."""

    def weighed(blend: Blend | None) -> Blend | None:
        if blend and len(blend[0]) > 1 and blend[1] is None:
            return blend[0], [float(Corpus(prefix).tokens) for prefix in blend[0]]
        return blend

    dataset.blend = weighed(dataset.blend)
    if dataset.blend_per_split:
        dataset.blend_per_split[0] = weighed(dataset.blend_per_split[0])


def shares(
    dataset: GPTDatasetConfig, corpora: Mapping[str, Corpus], samples: Sequence[int | None]
) -> Iterator[Share]:
    """`samples` is how many each split needs, or `None` for all that there are."""
    spans = dataset.split_matrix if dataset.blend else [(0.0, 1.0)] * len(SPLITS)
    blends = blend_by_split(dataset)
    for split, blend, span, wanted in zip(SPLITS, blends, spans, samples, strict=True):
        if not blend or not span:
            continue
        prefixes, weights = blend
        sizes = [corpora[prefix].tokens_in(span) for prefix in prefixes]
        weights = weights or [float(size) for size in sizes]
        total = sum(sizes) if wanted is None else wanted * dataset.sequence_length
        for prefix, size, weight in zip(prefixes, sizes, weights, strict=True):
            yield Share(split, prefix, size, round(total * weight / (sum(weights) or 1)))
