"""The data of `--sft`: files of conversations, split, mixed, cut to length and packed.

Which examples share a sample is cached too, so a second start does nothing for each conversation.
"""

import bisect
import functools
import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from megatron.training.argument_utils import tokenizer_config_from_args

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.lengths import sample_length
from megatron_ext.chat.conversations import Example
from megatron_ext.chat.packing import PackedSamples, Packing
from megatron_ext.data import blends
from megatron_ext.data.tokenizers.registry import build_tokenizer
from megatron_ext.errors import UsageError
from megatron_ext.files.cache import digest, made_once
from megatron_ext.files.new_folder import building
from megatron_ext.job.inputs import given_blends
from megatron_ext.preprocess.conversations import ConversationReader, TokenizedFile, mapped
from megatron_ext.preprocess.options import ConversationOptions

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


class Library:
    """The examples of several files, numbered through."""

    def __init__(self, files: list[TokenizedFile]) -> None:
        self.files = files
        self.firsts = [0, *itertools.accumulate(map(len, files))]

    def __call__(self, number: int) -> Example:
        place = bisect.bisect_right(self.firsts, number) - 1
        return self.files[place][number - self.firsts[place]]


def open_reader(command: Command) -> ConversationReader:
    args = command.args
    tokenizer = build_tokenizer(tokenizer_config_from_args(args), args.eod_token)
    return ConversationReader(tokenizer, ConversationOptions.from_args(args), args.data_cache_path)


def read_samples(command: Command, reader: ConversationReader) -> list[PackedSamples]:
    """For each split."""
    args = command.args
    whole, per_split = given_blends(command)
    given = [whole] * len(blends.SPLITS) if whole else per_split or [None] * len(blends.SPLITS)
    spans = blends.split_spans(args.split or "1") if whole else [(0.0, 1.0)] * len(given)
    samples = []
    notices: list[str] = []
    for split, blend, span in zip(blends.SPLITS, given, spans, strict=True):
        paths, weights = blends.tidy(blend, notices) if blend and span else ([], None)
        if split != "training":  # A loss on repeated rows says nothing more.
            weights = None
        sources = [
            Source(path, reader.open(path), span or (0, 0), weight)
            for path, weight in zip(paths, weights or itertools.repeat(None), strict=False)
        ]
        notices += [note for source in sources for file in source.files for note in file.notes()]
        samples.append(_packed(command, reader.root, split, sources, notices))
    command.notices += dict.fromkeys(notices)
    return samples


def _packing(command: Command) -> Packing:
    args = command.args
    multiple = 1
    if args.transformer_impl != "torch" and args.context_parallel_size > 1:
        multiple = 2 * args.context_parallel_size  # Transformer Engine splits each conversation.
    return Packing(sample_length(args), args.truncation_strategy, args.sft_packing, multiple)


def _packed(
    command: Command, cache: Path, split: str, sources: list[Source], notices: list[str]
) -> PackedSamples:
    packing = _packing(command)
    library = Library([file for source in sources for file in source.files])
    if not any(source.rows for source in sources):
        return PackedSamples(library, np.empty(0, np.int64), np.zeros(1, np.int64), packing)
    repeats = _repeats(sources)
    notices += [
        f"by its weight, an epoch takes each row of {source.name} {times:.3g} times."
        for source, times in zip(sources, repeats, strict=True)
        if times > 1.005
    ]
    parts = [([file.folder.name for file in each.files], each.span) for each in sources]
    name = f"samples-{digest(parts, repeats, packing)}"
    make = functools.partial(_write_layout, library, sources, repeats, packing)
    folder = made_once(cache / name, make)
    try:
        facts = json.loads((folder / "facts.json").read_bytes())
        order, bounds = (mapped(folder / name, np.int64) for name in ("order", "bounds"))
        if (len(order), len(bounds) - 1) != (facts["kept"], facts["samples"]):
            raise ValueError("a file is cut short")
    except (OSError, ValueError) as error:
        raise UsageError(
            f"the cache of the {split} samples is damaged. Delete {folder}."
        ) from error
    notices.append(
        f"{split}: {facts['examples']:,} rows, of which {facts['too_long']:,} are too long "
        f"(--truncation-strategy {packing.strategy}) and {facts['examples'] - len(order):,} are "
        f"left out. They fill {facts['filled']:.0%} of {facts['samples']:,} samples."
    )
    return PackedSamples(library, order, bounds, packing)


def _repeats(sources: list[Source]) -> list[float]:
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
    return repeats


def _mixed(library: Library, sources: list[Source], repeats: list[float]) -> np.ndarray:
    """The numbers of an epoch's examples."""
    firsts = iter(library.firsts)
    numbers = []
    for source, times in zip(sources, repeats, strict=True):
        spans = [
            (next(firsts), each.examples_of(*each.rows_in(source.span))) for each in source.files
        ]
        own = np.concatenate([first + np.arange(span.start, span.stop) for first, span in spans])
        whole, rest = divmod(round(times * len(own)), max(1, len(own)))
        numbers += [own] * whole + [np.random.default_rng(0).choice(own, rest, replace=False)]
    return np.concatenate(numbers)


def _write_layout(
    library: Library, sources: list[Source], repeats: list[float], packing: Packing, folder: Path
) -> None:
    numbers = _mixed(library, sources, repeats)
    lengths = np.concatenate([file.lengths() for file in library.files])[numbers]
    is_long = lengths > packing.length + 1
    is_kept = ~is_long
    for place in np.flatnonzero(is_long):
        is_kept[place] = packing.cut(library(numbers[place])).has_target
    rooms = packing.room(lengths[is_kept].clip(max=packing.length + 1))
    order, bounds = packing.bins(rooms)
    facts = {
        "examples": len(numbers),
        "too_long": int(is_long.sum()),
        "kept": len(order),
        "samples": len(bounds) - 1,
        "filled": int(rooms.sum()) / max(1, (len(bounds) - 1) * packing.length),
    }
    with building(folder) as draft:
        (draft / "order").write_bytes(numbers[is_kept][order].astype(np.int64).tobytes())
        (draft / "bounds").write_bytes(bounds.astype(np.int64).tobytes())
        (draft / "facts.json").write_text(json.dumps(facts))
