"""Build a Retro project: chunk database, embeddings, Faiss index and neighbours."""

import itertools
import os
import time
from collections.abc import Iterator
from datetime import timedelta

import torch

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.parser import borrow_arguments, build_tool_parser
from megatron_ext.arguments.parsing import read_tool_command
from megatron_ext.arguments.settings import split_words
from megatron_ext.compat.quiet import quiet_megatron
from megatron_ext.errors import UsageError, print_notices, require
from megatron_ext.features.retro.store.blocks import BuildRanks
from megatron_ext.features.retro.store.build import STAGES, Outcome, build
from megatron_ext.features.retro.store.index import RECALL_DEPTH
from megatron_ext.features.retro.store.inputs import BuildInputs
from megatron_ext.features.retro.store.options import IndexOptions, ProjectOptions
from megatron_ext.files.atomic import unwritable
from megatron_ext.launch import host
from megatron_ext.launch.ranks import fill_in_ranks, processes_on_this_node
from megatron_ext.launch.rendezvous import meet
from megatron_ext.progress import progress_bar
from megatron_ext.rules.values import malformed_split

_LAUNCH = ("device", "rank", "world_size", "local_rank", "dist_url")
_TASKS = {"build": STAGES, "index-build": STAGES[1:3]} | {stage: (stage,) for stage in STAGES}
# Ranks wait this long for each other, since one of them may be training a large index.
_PATIENCE = timedelta(days=7)


def main(argv: list[str]) -> None:
    command = _read(argv)
    args = command.args
    for module in ("faiss", "h5py"):
        require(module, "retro build", "retro")
    with quiet_megatron():
        inputs = BuildInputs(ProjectOptions.from_args(args), command.notices)
        if args.rank == 0:
            print_notices(command.notices)
        device, ranks, start = _device(command), _ranks(command), time.perf_counter()
        stages = {stage for task in _tasks(command) for stage in _TASKS[task]}
        try:
            outcome = build(inputs, IndexOptions.from_args(args), stages, ranks, device)
        except OSError as error:
            raise UsageError(f"the build stopped: {error}. Running it again continues.") from error
    if args.rank == 0:
        idle = map(command.spell, filter(command.given, outcome.idle))
        print_notices([f"{flag} has no effect on the index {outcome.index}." for flag in idle])
        print(*_report(outcome, ranks, time.perf_counter() - start), sep="\n")


def _read(argv: list[str]) -> Command:
    parser = build_tool_parser("retro build", __doc__, project=ProjectOptions, index=IndexOptions)
    borrow_arguments(parser, "launch", _LAUNCH)
    if argv[:1] not in (["build"], ["-h"], ["--help"]):
        raise UsageError("the command is megatron-ext retro build. --help lists its flags.")
    words, dropped = _without_bert(argv[argv[0] == "build" :])
    command = read_tool_command(parser, words)
    fill_in_ranks(command.args, command.settings, os.environ)
    if dropped:
        command.notices.append(
            f"--retro-embedder replaces Megatron's BERT, so these are dropped: {' '.join(dropped)}"
        )
    command.problems += _problems(command)
    if command.problems:
        raise UsageError(*command.problems)
    return command


def _without_bert(argv: list[str]) -> tuple[list[str], list[str]]:
    """In an older script, every flag but Retro's own describes the BERT that embeds."""
    berts = {"--retro-bert-tokenizer-type", "--retro-bert-vocab-file"}
    settings = split_words(argv)
    is_older = any(setting.flag.startswith("--retro-gpt-") for setting in settings) and any(
        setting.flag in berts for setting in settings
    )
    ours = ("--retro-", "--no-retro-", *(f"--{dest.replace('_', '-')}" for dest in _LAUNCH))
    dropped = [
        s.flag for s in settings if s.flag in berts or (is_older and not s.flag.startswith(ours))
    ]
    return [word for s in settings if s.flag not in dropped for word in s.words if word], dropped


def _tasks(command: Command) -> list[str]:
    return ",".join(command.args.retro_tasks).split(",")


def _problems(command: Command) -> Iterator[str]:
    args = command.args
    for dest in ("retro_project_dir", "data_path"):
        if not getattr(args, dest):
            yield f"missing {command.flag(dest)}."
    if args.retro_project_dir and (reason := unwritable(args.retro_project_dir)):
        yield f"{command.spell('retro_project_dir')}: {reason}."
    yield from malformed_split(command)
    if args.seq_length % args.chunk_length:
        yield f"{command.spell('seq_length')} is not a multiple of {command.spell('chunk_length')}."
    if args.retro_query_num_neighbors_save > args.retro_query_num_neighbors_query:
        yield "--retro-query-num-neighbors-save is above --retro-query-num-neighbors-query."
    for task in sorted(set(_tasks(command)) - _TASKS.keys()):
        yield f"--retro-tasks {task}: choose from {', '.join(_TASKS)}."
    if args.device == "cuda" and not torch.cuda.is_available():
        yield "--device cuda: there is no GPU here."


def _device(command: Command) -> torch.device:
    if command.args.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", command.args.local_rank % torch.cuda.device_count())
    host.share_cores(processes_on_this_node(os.environ) or 1)
    return torch.device("cpu")


def _ranks(command: Command) -> BuildRanks:
    args, topics = command.args, itertools.count()
    rendezvous = meet(args.rank, args.world_size, args.dist_url, timedelta(minutes=10))
    rendezvous.timeout = _PATIENCE

    def wait() -> None:
        rendezvous.gather(f"stage {next(topics)}", None)

    return BuildRanks(
        rendezvous.rank, rendezvous.world_size, wait, progress_bar, args.retro_task_validate
    )


def _report(outcome: Outcome, ranks: BuildRanks, seconds: float) -> Iterator[str]:
    yield f"{outcome.chunks:,} chunks, index {outcome.index}"
    if ranks.validates:
        yield f"{ranks.validated} blocks came out the same again"
    elif outcome.embedded:
        rate = outcome.embedded / seconds
        yield f"rank 0 embedded {outcome.embedded:,} in {seconds:.0f} s, {rate:.0f} per second"
    if outcome.recall is not None:
        yield f"recall of the {RECALL_DEPTH} nearest, against exact search: {outcome.recall:.3f}"
