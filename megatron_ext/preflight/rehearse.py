"""Train, save and resume a toy of a cluster's command, on the CPU and in a scratch folder."""

import multiprocessing
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_ext.arguments.options import Options, option
from megatron_ext.arguments.parser import as_sub_command
from megatron_ext.arguments.parsing import read_command, take_own_options
from megatron_ext.errors import UsageError, dests_of
from megatron_ext.files.metrics import read_metrics, series
from megatron_ext.preflight import rehearsal_rank
from megatron_ext.preflight.cluster import outside_any_job, validate_for_cluster
from megatron_ext.preflight.script.options import ScriptOptions
from megatron_ext.preflight.toy import SAVED_STEP, STEPS, Toy
from megatron_ext.toolkit.local_ranks import run_ranks

_PATIENCE_SECONDS = 600


@dataclass
class RehearseOptions(Options):
    """The flags of rehearse itself. --world-size gives the size of the real job."""

    skip_files: bool = False
    """Use mock data and no tokenizer, and open no checkpoint."""

    max_processes: int = option(4, above=0)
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


def rehearse(argv: Sequence[str]) -> tuple[Rehearsal, RehearseOptions]:
    """A command that the cluster itself would refuse is a `UsageError`."""
    with outside_any_job(), tempfile.TemporaryDirectory(prefix="rehearsal-") as folder:
        scratch = Path(folder)
        provider = as_sub_command("rehearse", __doc__, RehearseOptions, ScriptOptions)
        command = read_command(argv, provider)
        options = take_own_options(command, RehearseOptions)
        configs = validate_for_cluster(command, options.skip_files).configs
        if command.problems or configs is None:
            raise UsageError(*command.problems or ["the model is in the checkpoint: open it."])
        toy = Toy(command, configs.final, scratch, options.skip_files, options.max_processes)
        report = Rehearsal(toy.processes, list(_shrunk(toy)), toy.untried + _swapped(toy))
        for name, changes in _phases(toy, report):
            if failure := _run(toy.words(changes), toy.processes, scratch / name):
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
    small = read_command(toy.words({}))
    validate_for_cluster(small, skip_files=True)
    swapped = list(small.swapped)
    if toy.args.transformer_impl == "local" and "transformer_impl" in dests_of(small.problems):
        swapped.insert(0, "--transformer-impl local, which needs Apex for this")
        toy.changes["transformer_impl"] = "torch"
    elif toy.args.transformer_impl == "transformer_engine":
        swapped.insert(0, "Transformer Engine's kernels")
    return swapped


def _phases(toy: Toy, report: Rehearsal) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each one's name, and its values beyond the toy's."""
    if toy.args.use_megatron_fsdp or toy.args.use_torch_fsdp2:
        report.untried.append("saving and resuming under FSDP")
        yield "train", {}
        return
    if toy.base:
        yield "base", toy.base
    folder = str(toy.scratch / "checkpoints")
    saving = {"save": folder, "save_interval": SAVED_STEP}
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
