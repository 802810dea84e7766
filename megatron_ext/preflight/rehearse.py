"""Train, save and resume a toy of a cluster's command, on the CPU and in a scratch folder."""

import multiprocessing
import tempfile
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron.training.argument_utils import ArgumentGroupFactory

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import Options
from megatron_ext.arguments.parsing import read_command
from megatron_ext.errors import UsageError
from megatron_ext.files.metrics import read_metrics, series
from megatron_ext.launch.local import run_ranks
from megatron_ext.preflight import rehearsal_rank
from megatron_ext.preflight.cluster import judge, outside_any_job, rewritten
from megatron_ext.preflight.toy import SAVED_STEP, STEPS, Toy
from megatron_ext.rules.values import not_positive

_PATIENCE_SECONDS = 600
_SWAPPED = "--device cpu swapped: "
_LORA = ("lora_rank", "lora_alpha", "lora_dropout", "lora_targets", "retro_freeze_base")


@dataclass
class RehearseOptions(Options):
    """The flags of rehearse itself. --world-size gives the size of the real job."""

    skip_files: bool = False
    """Use mock data and no tokenizer, and open no checkpoint."""

    max_processes: int = 4
    """Each kind of parallelism is tried at size 2, as far as this many processes allow."""

    json: bool = False
    """Print the report as one JSON object."""


@dataclass
class Rehearsal:
    processes: int
    shrunk: list[str]
    untried: list[str]
    """What only the cluster can try."""
    done: list[str] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    failure: str | None = None
    """The end of the log of the phase that failed."""


def _add_options(parser: ArgumentParser) -> ArgumentParser:
    parser.prog, parser.description = "megatron-ext rehearse", __doc__
    ArgumentGroupFactory(RehearseOptions).build_group(parser, "rehearse")
    return parser


def rehearse(argv: Sequence[str]) -> tuple[Rehearsal, RehearseOptions]:
    """A command that the cluster itself would refuse is a `UsageError`."""
    with outside_any_job(), tempfile.TemporaryDirectory(prefix="rehearsal-") as folder:
        command, scratch = read_command(argv, _add_options), Path(folder)
        options = RehearseOptions.from_args(command.args)
        command.problems += not_positive(command, "max_processes")
        for dest in vars(options):
            command.settings.pop(dest, None)
        judge(command, options.skip_files)
        if command.problems or command.final is None:
            raise UsageError(*command.problems or ["the model is in the checkpoint: open it."])
        toy = Toy(command, scratch, options.skip_files, options.max_processes)
        report = Rehearsal(toy.processes, list(_shrunk(toy)), toy.untried + _swapped(toy))
        for name, changes in _phases(toy, report):
            words = rewritten(command, toy.changes | changes | {"world_size": toy.processes})
            if failure := _run(words, toy.processes, scratch / name):
                report.failure = failure
                break
            report.done.append(name)
        if (metrics := scratch / "metrics.jsonl").exists():
            report.losses = series(read_metrics(metrics), "train", "loss")[1]
        if not report.failure and len(report.losses) != STEPS:
            report.failure = f"only {len(report.losses)} of {STEPS} steps gave a finite loss."
    return report, options


def _shrunk(toy: Toy) -> Iterator[str]:
    for dest, value in toy.changes.items():
        was = getattr(toy.args, dest, None)
        if type(value) is type(was) is int and value != was:
            yield f"{toy.command.flag(dest)} {was} -> {value}"


def _swapped(toy: Toy) -> list[str]:
    """What the toy's own start-up will turn off, for lack of a GPU."""

    def judged() -> Command:
        command = read_command(rewritten(toy.command, toy.changes | {"world_size": toy.processes}))
        judge(command, skip_files=True)
        return command

    small, swapped = judged(), []
    if toy.args.transformer_impl == "local" and any("impl local" in p for p in small.problems):
        swapped.append("--transformer-impl local, which needs Apex for this")
        toy.changes["transformer_impl"] = "torch"
    elif toy.args.transformer_impl == "transformer_engine":
        swapped.append("Transformer Engine's kernels")
    notes = (note for note in small.notices if note.startswith(_SWAPPED))
    changes = (each for note in notes for each in note.removeprefix(_SWAPPED).split(", "))
    return swapped + [each.split(" -> ")[0].removesuffix(" off") for each in changes]


def _phases(toy: Toy, report: Rehearsal) -> Iterator[tuple[str, dict[str, Any]]]:
    args, start = toy.args, {}
    if args.use_megatron_fsdp or args.use_torch_fsdp2:
        report.untried.append("saving and resuming under FSDP")
        yield "train", {}
        return
    if args.lora_rank or args.retro_freeze_base:
        start = {"pretrained_checkpoint": str(toy.scratch / "base.checkpoints")}
        plain = dict.fromkeys([*_LORA, "retro_add_retriever"])
        yield "base", plain | {"save": start["pretrained_checkpoint"], "exit_interval": 1}
    folder = str(toy.scratch / "checkpoints")
    saving = start | {"save": folder, "save_interval": SAVED_STEP}
    yield "train and save", saving | {"exit_interval": SAVED_STEP}
    yield "resume", saving | {"load": folder}


def _run(words: list[str], processes: int, folder: Path) -> str | None:
    """Run one phase. Returns the end of a failed rank's log, or `None` if all succeeded."""
    folder.mkdir()
    # The fork server imports Megatron once, for all ranks of all phases.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([rehearsal_rank.__name__, *rehearsal_rank.IMPORTED_LATE])
    words = [*words, f"--dist-url=file://{folder}/store"]
    logs = [folder / f"{rank}.log" for rank in range(processes)]
    ranks = [
        context.Process(
            target=rehearsal_rank.run_rank, args=(rank, processes, words, log), daemon=True
        )
        for rank, log in enumerate(logs)
    ]
    try:
        failed = run_ranks(ranks, _PATIENCE_SECONDS)
    except TimeoutError:
        return f"it did not end within {_PATIENCE_SECONDS} s."
    if failed is None:
        return None
    lines = logs[failed].read_text(errors="replace").splitlines()
    return "\n".join(lines[-25:]) or f"a rank ended with {ranks[failed].exitcode}."
