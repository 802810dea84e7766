"""Which corpora a run draws on, and how much of each."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from megatron.core.datasets.gpt_dataset import GPTDatasetConfig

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


def blends_of(dataset: GPTDatasetConfig) -> list[Blend]:
    return [blend for blend in [dataset.blend, *(dataset.blend_per_split or [])] if blend]


def prefixes_of(dataset: GPTDatasetConfig) -> list[str]:
    return list(dict.fromkeys(prefix for prefixes, _ in blends_of(dataset) for prefix in prefixes))


def tidy(blend: Blend, notices: list[str]) -> Blend:
    """Without file suffixes, and without the corpora of weight 0 that upstream would trip on."""
    prefixes, weights = [without_suffix(prefix) for prefix in blend[0]], blend[1]
    if weights is None:
        if numbers := [prefix for prefix in prefixes if is_weight(prefix)]:
            raise UsageError(
                f"the blend has a weight, {numbers[0]}, but not one before every prefix. "
                "Write WEIGHT PREFIX WEIGHT PREFIX, or prefixes alone."
            )
        return prefixes, None
    if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise UsageError(f"a blend's weights must be 0 or more, and not all 0: {weights}.")
    pairs = list(zip(prefixes, weights, strict=True))
    notices += [
        f"{prefix} has weight 0, and is left out." for prefix, weight in pairs if not weight
    ]
    return [p for p, weight in pairs if weight], [weight for _, weight in pairs if weight]


def is_weight(word: str) -> bool:
    return word.replace(".", "", 1).isdecimal() and not os.path.exists(f"{word}.idx")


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
    for index, (split, wanted) in enumerate(zip(SPLITS, samples, strict=True)):
        if dataset.blend:
            blend, span = dataset.blend, dataset.split_matrix[index]
        else:
            blend, span = (dataset.blend_per_split or [None] * 3)[index], (0.0, 1.0)
        if not blend or not span:
            continue
        prefixes, weights = blend
        sizes = [_tokens_in(corpora[prefix], span) for prefix in prefixes]
        weights = weights or [float(size) for size in sizes]
        total = sum(sizes) if wanted is None else wanted * dataset.sequence_length
        for prefix, size, weight in zip(prefixes, sizes, weights, strict=True):
            yield Share(split, prefix, size, round(total * weight / (sum(weights) or 1)))


def _tokens_in(corpus: Corpus, span: tuple[float, float]) -> int:
    start, end = corpus.token_range(span)
    return end - start
