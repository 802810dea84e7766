"""The training runs that the page starts on this machine: starting, watching and stopping them.

A run is a folder and its own detached processes, and the page keeps nothing in memory. So a run
outlives the page, and a page that is started later finds it again.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_ext.compat import devices
from megatron_ext.errors import UsageError
from megatron_ext.files import metrics as metrics_file
from megatron_ext.files.atomic import write_atomically
from megatron_ext.files.metrics_reader import read_metrics, series
from megatron_ext.files.text import read_text
from megatron_ext.files.versions import require_known_version
from megatron_ext.toolkit.local_ranks import rank_environment, start_detached

RECORD = "run.json"
RECORD_VERSION = 1
PROGRAM = [sys.executable, "-m", "megatron_ext"]
_LOG_BYTES = 20_000
_FAILURE = re.compile(r"^(rank \d+: )?error: |Traceback \(most recent", re.MULTILINE)
_SECONDS_TO_GENERATE = 600
_START_TIME_FIELD = 19  # In /proc/PID/stat, counted from the state.


def _process_identity(pid: int) -> str | None:
    """A live process's boot and start time, which tell it from a later one with the same id."""
    try:
        # The fields follow the program's name, which is in brackets and can hold any character.
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None
    is_zombie = fields[0] == "Z"
    return None if is_zombie else f"{boot} {fields[_START_TIME_FIELD]}"


@dataclass(frozen=True)
class Run:
    """One run's folder. If a newer release made it, asking for its state is a `UsageError`."""

    folder: Path

    def _record(self) -> dict[str, Any]:
        """The content of run.json. A damaged one counts as a run without processes."""
        path = self.folder / RECORD
        empty: dict[str, Any] = {"processes": [], "save": ""}
        try:
            record = json.loads(read_text(path))
            version = int(record["version"])
        except (UsageError, ValueError, KeyError, TypeError):
            return empty
        require_known_version(version, RECORD_VERSION, path)
        return record if record.get("processes") and record.get("save") else empty

    @property
    def checkpoints(self) -> str:
        return self._record()["save"]

    def living(self) -> list[int]:
        """The process ids of the ranks that are still running."""
        started = self._record()["processes"]
        return [pid for pid, identity in started if identity and _process_identity(pid) == identity]

    @property
    def state(self) -> str:
        was_stopped = (self.folder / "stopped").exists()
        if self.living():
            return "stopping" if was_stopped else "running"
        if was_stopped:
            return "stopped"
        return "failed" if _FAILURE.search(self.log()) else "ended"

    def stop(self) -> None:
        """Ask the run to save and exit. A second call kills it."""
        number = signal.SIGKILL if self.state == "stopping" else signal.SIGTERM
        for pid in self.living():
            (self.folder / "stopped").touch()
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def log(self) -> str:
        """The end of the log, which can start in the middle of a character."""
        with suppress(OSError), (self.folder / "log.txt").open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _LOG_BYTES))
            return file.read().decode(errors="replace")
        return ""

    def losses(self) -> list[tuple[int, float, str]]:
        """The points of the loss plot: a step, its loss, and "train" or "validation"."""
        try:
            records = read_metrics(self.folder)
        except UsageError:  # The run has not written any yet.
            return []
        points = []
        for event in ("train", "validation"):
            steps, losses = series(records, event, "loss")
            points += [(step, loss, event) for step, loss in zip(steps, losses, strict=True)]
        return points


def find_runs(root: Path) -> dict[str, Run]:
    """The runs under `root` by name, the newest first."""
    records = sorted(root.glob(f"*/{RECORD}"), reverse=True)
    return {path.parent.name: Run(path.parent) for path in records}


def start_run(root: Path, words: list[str], processes: int, save: str | None) -> Run:
    """Start training in a new folder under `root`, which also gets the checkpoints by default."""
    root.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=root))
    save = os.path.abspath(save or folder / "checkpoints")
    words = [*words, f"--save={save}", f"--metrics-file={folder / metrics_file.NAME}"]
    words += ["--exit-signal-handler", f"--dist-url=file://{folder}/store"]
    with (folder / "log.txt").open("ab") as log:
        pids = start_detached([*PROGRAM, "train", *words], processes, log)
    started = [(pid, _process_identity(pid)) for pid in pids]
    record = {"version": RECORD_VERSION, "flags": words, "save": save, "processes": started}
    write_atomically(folder / RECORD, json.dumps(record, indent=2).encode())
    return Run(folder)


def continuation(checkpoint: str, prompt: str, tokens: str) -> str:
    """What `generate` prints for a prompt, or its error."""
    flags = [f"--load={checkpoint}", f"--prompt={prompt}", f"--max-new-tokens={tokens}"]
    try:
        result = subprocess.run(
            [*PROGRAM, "generate", *flags],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=rank_environment(0, 1),
            timeout=_SECONDS_TO_GENERATE,
        )
    except (subprocess.TimeoutExpired, OSError, ValueError) as error:
        return f"error: {error}"
    return result.stderr[-2000:] if result.returncode else result.stdout.removesuffix("\n")


def too_many(processes: int) -> list[str]:
    """An error if the job is too large for this machine, as a cluster's recipe would be."""
    most = devices.gpu_count() or max(2, os.cpu_count() or 1)
    if processes > most:
        return [f"this machine can run {most} processes, not {processes}."]
    return []
