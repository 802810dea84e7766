"""How far a run has come, and how it ended: from its processes, its exit code and its log."""

import re
import signal
import statistics
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from megatron_ext.checkpoints.folders import tracked_step
from megatron_ext.errors import UsageError
from megatron_ext.ui.runs import Run

State = Literal["starting", "running", "stopping", "stopped", "finished", "failed", "unreadable"]

_STEP = re.compile(r"iteration +(\d+)/ *(\d+) \|.*?per iteration \(ms\): ([\d.]+)")
_ERROR = re.compile(r"^(?:rank \d+: )?error: (.*)", re.MULTILINE)
_EXCEPTION = re.compile(r"^(?:\[rank\d+\]: )?([\w.]+(?:Error|Exception)\b.*)", re.MULTILINE)
# Megatron's line for a signal, a time limit or --exit-interval. All three exit with 0.
_EARLY_EXIT = re.compile(r"\[(exiting program [^]]*)\]")


@dataclass
class Status:
    state: State
    reason: str | None = None
    """A key of the texts' `[reasons]`."""
    detail: str = ""
    step: int = 0
    steps: int | None = None
    saved_step: int | None = None
    seconds_left: float | None = None

    @property
    def is_going(self) -> bool:
        return self.state in ("starting", "running", "stopping")

    @property
    def can_continue(self) -> bool:
        return self.state in ("stopped", "failed")


def status_of(run: Run) -> Status:
    try:
        return _status(run)
    except UsageError as error:
        return Status("unreadable", "message", " ".join(error.problems))


def _status(run: Run) -> Status:
    is_going = run.is_going()  # First, or a run could end between reading its log and this.
    record = run.record()
    if not record.flags:
        return Status("unreadable", "damaged")
    log = run.log(record.log_start)
    lines = _STEP.findall(log)
    step, steps = map(int, lines[-1][:2]) if lines else (0, record.steps)
    saved_step = None
    with suppress(UsageError, OSError):
        saved_step = tracked_step(record.save)
    if not is_going:
        status = _after_the_end(
            run, log, reached_the_end=bool(steps) and steps in (step, saved_step)
        )
    elif run.was_stopped():
        status = Status("stopping")
    else:
        status = Status("running" if lines else "starting")
    status.saved_step = saved_step
    # The log has only every so many steps. The last save is at the very step where the run left.
    has_left = status.state in ("stopped", "finished")
    status.step = max(step, status.saved_step or 0) if has_left or not lines else step
    status.steps = steps
    if status.state == "running" and steps:
        milliseconds = statistics.median(float(line[2]) for line in lines[-20:])
        status.seconds_left = (steps - step) * milliseconds / 1000
    return status


def _after_the_end(run: Run, log: str, reached_the_end: bool) -> Status:
    # There is no code if the supervisor was killed too, or if an earlier release started the run.
    rank, code = run.ending() or (0, None)
    if code in (-signal.SIGKILL, -signal.SIGTERM):
        if run.was_stopped():
            return Status("stopped", "unsaved")
        return Status("failed", "killed", f"{_signal_name(-code)} (rank {rank})")
    complaints = list(dict.fromkeys(_ERROR.findall(log))) or _EXCEPTION.findall(log)[-1:]
    if complaints and code != 0:
        return Status("failed", "message", "\n".join(complaints))
    if code and code < 0:  # As after a CUDA fault, or a timeout of NCCL's.
        return Status("failed", "aborted", f"{_signal_name(-code)} (rank {rank})")
    if code:
        return Status("failed", "exit_code", str(code))
    if early := _EARLY_EXIT.search(log):
        return Status("stopped") if run.was_stopped() else Status("stopped", "outside", early[1])
    if code == 0 or reached_the_end:
        return Status("finished")
    return Status("stopped", "unsaved") if run.was_stopped() else Status("failed", "vanished")


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in signal.Signals else f"signal {number}"
