"""Which rows of which files each split takes, by --split and by the paths' weights."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from megatron_ext.arguments.command import Command
from megatron_ext.data import blends
from megatron_ext.errors import UsageError
from megatron_ext.job.inputs import given_blends
from megatron_ext.preprocess.conversations import ConversationReader, TokenizedFile

_MOST_GROWTH = 100


@dataclass(frozen=True)
class Source:
    """What one split takes from the files behind one path."""

    name: str
    files: list[TokenizedFile]
    span: tuple[float, float]
    weight: float | None

    @property
    def rows(self) -> int:
        return sum(end - first for first, end in (each.rows_in(self.span) for each in self.files))


def sources_by_split(
    command: Command, reader: ConversationReader, notices: list[str]
) -> Iterator[tuple[str, list[Source]]]:
    whole, per_split = given_blends(command)
    given = [whole] * len(blends.SPLITS) if whole else per_split or [None] * len(blends.SPLITS)
    spans = blends.split_spans(command.args.split or "1") if whole else [(0.0, 1.0)] * len(given)
    for split, blend, span in zip(blends.SPLITS, given, spans, strict=True):
        paths, weights = blends.tidy(blend, notices) if blend and span else ([], None)
        if split != "training":  # A loss on repeated rows says nothing more.
            weights = None
        sources = [
            Source(path, reader.open(path), span or (0, 0), weight)
            for path, weight in zip(paths, weights or itertools.repeat(None), strict=False)
        ]
        notices += [note for source in sources for file in source.files for note in file.notes()]
        yield split, sources


def repeats_of(sources: list[Source], notices: list[str]) -> list[float]:
    """How often an epoch takes each source's rows. Weights are shares of rows, and none is lost."""
    densities = [each.weight / each.rows if each.weight and each.rows else 0 for each in sources]
    if not any(densities):
        return [1.0] * len(sources)
    repeats = [density / min(filter(None, densities)) for density in densities]
    rows = [source.rows for source in sources]
    if np.dot(repeats, rows) > _MOST_GROWTH * sum(rows):
        raise UsageError(
            f"by these weights, an epoch would have over {_MOST_GROWTH} times the rows that there "
            f"are: {', '.join(f'{each.rows:,} in {each.name}' for each in sources)}."
        )
    notices += [
        f"by its weight, an epoch takes each row of {source.name} {times:.3g} times."
        for source, times in zip(sources, repeats, strict=True)
        if times > 1.005
    ]
    return repeats


def repeated(items: np.ndarray, times: float) -> list[np.ndarray]:
    """Whole copies, and a seeded choice for the fraction."""
    whole, rest = divmod(round(times * len(items)), max(1, len(items)))
    return [items] * whole + [np.random.default_rng(0).choice(items, rest, replace=False)]
