"""Train, save and resume toys of a cluster's command, on the CPU and in a scratch folder."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from megatron_ext.arguments.options import Options, option
from megatron_ext.arguments.parsing import read_command
from megatron_ext.arguments.sub_commands import as_sub_command, take_own_options
from megatron_ext.errors import UsageError, dests_of
from megatron_ext.preflight.cluster import outside_any_job, validate_for_cluster
from megatron_ext.preflight.rehearsal_run import ToyRun, run_toy
from megatron_ext.preflight.script.options import ScriptOptions
from megatron_ext.preflight.toy import Toy
from megatron_ext.preflight.toy_layouts import choose_layouts


@dataclass
class RehearseOptions(Options):
    """The flags of rehearse itself. --world-size gives the size of the real job."""

    skip_files: bool = False
    """Use mock data and no tokenizer, and open no checkpoint."""

    max_processes: int = option(4, above=0)
    """Of one toy. Each kind of parallelism is tried at size 2, in as many toys as that takes."""

    json: bool = False
    """Print the report as one JSON object."""


@dataclass
class Rehearsal:
    processes: int
    """Of the largest toy."""
    shrunk: list[str]
    untried: list[str]
    """What no toy has, and only the cluster can try."""
    done: list[str] = field(default_factory=list)
    """With `losses`, of the toy that failed, or else of the first."""
    losses: list[float] = field(default_factory=list)
    failure: str | None = None
    """The exception."""
    log: str | None = None
    """The path of the whole log of the toy that failed."""
    toys: list[ToyRun] = field(default_factory=list)
    """Those that ran. None runs after a failure."""


def rehearse(argv: Sequence[str]) -> tuple[Rehearsal, RehearseOptions]:
    """A command that the cluster itself would refuse is a `UsageError`."""
    with outside_any_job(), tempfile.TemporaryDirectory(prefix="rehearsal-") as folder:
        toys, options = make_toys(argv, Path(folder))
        untried = [item for item in toys[0].untried if all(item in toy.untried for toy in toys)]
        report = Rehearsal(max(toy.processes for toy in toys), list(_shrunk(toys)), untried)
        for toy in toys:
            report.toys.append(run_toy(toy))
            if report.toys[-1].failure:
                break
    shown = report.toys[-1] if report.toys[-1].failure else report.toys[0]
    report.done = shown.done
    report.losses = shown.losses
    report.failure = shown.failure
    report.log = shown.log
    return report, options


def make_toys(argv: Sequence[str], scratch: Path) -> tuple[list[Toy], RehearseOptions]:
    provider = as_sub_command("rehearse", __doc__, RehearseOptions, ScriptOptions)
    command = read_command(argv, provider)
    options = take_own_options(command, RehearseOptions)
    configs = validate_for_cluster(command, options.skip_files).configs
    if command.problems or configs is None:
        raise UsageError(*command.problems or ["the model is in the checkpoint: open it."])
    toys = []
    for number, layout in enumerate(choose_layouts(command.args, options.max_processes)):
        folder = scratch / str(number)
        folder.mkdir()
        toys.append(Toy(command, configs.final, folder, options.skip_files, layout))
        _fit_to_the_cpu(toys[-1])
    return toys, options


def _shrunk(toys: list[Toy]) -> Iterator[str]:
    """Each size, at the largest that any toy has."""
    command = toys[0].command
    for dest in toys[0].changes:
        was = getattr(command.args, dest, None)
        sizes = [toy.changes[dest] for toy in toys if type(toy.changes.get(dest)) is int]
        if sizes and type(was) is int and max(sizes) != was:
            yield f"{command.flag(dest)} {was} -> {max(sizes)}"


def _fit_to_the_cpu(toy: Toy) -> None:
    """List what the toy's own start-up will turn off, and leave out what it would refuse.

    The real command is sound. So such a flag needs a size, a flag or a library that the toy lacks.
    """
    if toy.args.transformer_impl == "transformer_engine":
        toy.untried.append("Transformer Engine's kernels")
    while True:
        small = read_command(toy.words({}))
        validate_for_cluster(small, skip_files=True)
        refused = dests_of(small.problems) - toy.changes.keys()
        if toy.args.transformer_impl == "local" and "transformer_impl" in refused:
            toy.untried.append("--transformer-impl local, which needs Apex for this")
            toy.changes["transformer_impl"] = "torch"
        elif culprits := [dest for dest in small.settings if dest in refused]:
            toy.untried.append(small.spell(culprits[-1]))
            toy.changes[culprits[-1]] = None
        else:
            toy.untried += small.swapped
            return
