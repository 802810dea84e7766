"""The data of `--sft`: files of conversations, split, mixed, cut to length and packed.

Which examples share a sample is cached too, so a second start does nothing for each conversation.
"""

import bisect
import functools
import itertools
import json
from pathlib import Path

import numpy as np
from megatron.training.argument_utils import tokenizer_config_from_args

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.lengths import sample_length
from megatron_ext.chat.conversations import Example
from megatron_ext.chat.packing import PackedSamples, Packing
from megatron_ext.data.tokenizers.registry import build_tokenizer
from megatron_ext.errors import UsageError
from megatron_ext.files.cache import digest, made_once
from megatron_ext.files.new_folder import building
from megatron_ext.preprocess.conversations import ConversationReader, TokenizedFile, mapped
from megatron_ext.preprocess.mixing import Source, repeated, repeats_of, sources_by_split
from megatron_ext.preprocess.options import ConversationOptions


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
    samples = []
    notices: list[str] = []
    for split, sources in sources_by_split(command, reader, notices):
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
    repeats = repeats_of(sources, notices)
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


def _mixed(library: Library, sources: list[Source], repeats: list[float]) -> np.ndarray:
    """The numbers of an epoch's examples."""
    firsts = iter(library.firsts)
    numbers = []
    for source, times in zip(sources, repeats, strict=True):
        spans = [
            (next(firsts), each.examples_of(*each.rows_in(source.span))) for each in source.files
        ]
        own = np.concatenate([first + np.arange(span.start, span.stop) for first, span in spans])
        numbers += repeated(own, times)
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
