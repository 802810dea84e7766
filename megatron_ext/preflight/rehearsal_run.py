"""Runs one toy, phase by phase, and keeps its logs if it fails."""

import multiprocessing
import os
import re
import shlex
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_ext.files.metrics_reader import read_metrics, series
from megatron_ext.preflight import rehearsal_rank
from megatron_ext.preflight.toy import SAVED_STEP, STEPS, Toy
from megatron_ext.toolkit.local_ranks import run_ranks

_PATIENCE_SECONDS = 600


@dataclass
class ToyRun:
    parallelism: list[str]
    processes: int
    done: list[str] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    failure: str | None = None
    log: str | None = None
    """After a failure, a file with all that the ranks printed. Nothing deletes it."""


def run_toy(toy: Toy) -> ToyRun:
    run = ToyRun(list(toy.layout.kinds), toy.processes)
    log = []
    for name, changes in _phases(toy).items():
        folder = toy.scratch / name
        words = toy.words(changes)
        run.failure = _run_phase(words, toy.processes, folder)
        log.append(f"==== {name}: megatron-ext train {shlex.join(words)}\n")
        for path in sorted(folder.glob("*.log")):
            log.append(f"==== {name}, rank {path.stem}\n{path.read_text(errors='replace')}")
        if run.failure:
            break
        run.done.append(name)
    if (metrics := toy.scratch / "metrics.jsonl").exists():
        run.losses = series(read_metrics(metrics), "train", "loss")[1]
    if not run.failure and len(run.losses) != STEPS:
        run.failure = f"only {len(run.losses)} of {STEPS} steps gave a finite loss."
    if run.failure:
        descriptor, run.log = tempfile.mkstemp(prefix="megatron-ext-rehearsal-", suffix=".log")
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write("\n".join(log))
    return run


def _phases(toy: Toy) -> dict[str, dict[str, Any]]:
    """By name: each one's values beyond the toy's."""
    if not toy.can_save:
        return {"train": {}}
    folder = str(toy.scratch / "checkpoints")
    saving = {"save": folder, "save_interval": SAVED_STEP}
    phases = {"base": toy.base} if toy.base else {}
    phases["train and save"] = saving | {"exit_interval": SAVED_STEP}
    phases["resume"] = saving | {"load": folder}
    return phases


def _run_phase(words: list[str], processes: int, folder: Path) -> str | None:
    """Returns what ended the first rank to fail, or `None` if all succeeded."""
    folder.mkdir()
    # The fork server imports Megatron once, for all ranks of all phases.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([rehearsal_rank.__name__, *rehearsal_rank.IMPORTED_LATE])
    words = [*words, f"--dist-url=file://{folder}/store"]
    ranks = [
        context.Process(
            target=rehearsal_rank.run_rank,
            args=(rank, processes, words, dict(os.environ), folder / f"{rank}.log"),
            daemon=True,
        )
        for rank in range(processes)
    ]
    try:
        failed = run_ranks(ranks, _PATIENCE_SECONDS)
    except TimeoutError:
        return f"it did not end within {_PATIENCE_SECONDS} s."
    if failed is None:
        return None
    if (error := folder / f"{failed}.error").exists():
        return error.read_text(errors="replace")
    # Upstream logs some failures and then exits, as it does on a NaN.
    printed = (folder / f"{failed}.log").read_text(errors="replace")
    logged = re.findall(r".*(?:ERROR|Unexpected result|Fatal Python error).*", printed)
    return "\n".join([f"rank {failed} ended with exit code {ranks[failed].exitcode}.", *logged[:1]])
