"""The training runs that the page starts on this machine: starting, stopping and continuing them.

A run is a folder and its own detached processes, and the page keeps nothing in memory. So a run
outlives the page, and a page that is started later finds it again.
"""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from megatron_ext.errors import UsageError
from megatron_ext.files import metrics as metrics_file
from megatron_ext.files.atomic import write_atomically
from megatron_ext.files.text import read_text
from megatron_ext.files.versions import require_known_version
from megatron_ext.ui import supervisor
from megatron_ext.ui.supervisor import RECORD

RECORD_VERSION = 1
CHECKPOINTS = "checkpoints"
_EXIT = "exit.json"
_LOG = "log.txt"
_STOPPED = "stopped"
_STORE = "store"
_LOG_BYTES = 40_000
_START_TIME_FIELD = 19  # In /proc/PID/stat, counted from the state.

Process = tuple[int, str | None]
"""An id, and the identity that tells it from a later process with the same id."""


@dataclass
class Record:
    """The content of run.json. Earlier releases wrote only the first three."""

    flags: list[str] = field(default_factory=list)
    save: str = ""
    processes: list[Process] = field(default_factory=list)
    """The ranks of the latest start."""
    supervisor: Process | None = None
    working_folder: str | None = None
    steps: int | None = None
    log_start: int = 0
    """The byte of the log at which the latest start begins."""


@dataclass(frozen=True)
class Run:
    """One run's folder. If a newer release made it, reading it is a `UsageError`."""

    folder: Path

    def record(self) -> Record:
        """A damaged one counts as a run without processes."""
        stored = _read(self.folder / RECORD, RECORD_VERSION)
        if not isinstance(stored.get("processes"), list):
            return Record()
        known = {each.name for each in fields(Record)}
        record = Record(**{key: value for key, value in stored.items() if key in known})
        _follow_the_folder(record, self.folder.absolute())
        return record

    def ending(self) -> tuple[int, int] | None:
        """The first rank that failed and its exit code, if the supervisor has written them."""
        stored = _read(self.folder / _EXIT, supervisor.EXIT_VERSION)
        return (stored["rank"], stored["code"]) if stored else None

    def living(self) -> list[int]:
        """The process ids of the ranks that are still running."""
        return [process[0] for process in self.record().processes if _is_alive(process)]

    def is_going(self) -> bool:
        watcher = self.record().supervisor
        return bool(self.living() or (watcher and _is_alive(watcher)))

    def was_stopped(self) -> bool:
        """Whether the page has asked the latest start to stop."""
        return (self.folder / _STOPPED).exists()

    def log(self, start: int = 0) -> str:
        """The last whole lines of the log, from the byte `start` at the earliest."""
        with suppress(OSError), (self.folder / _LOG).open("rb") as file:
            tail = os.fstat(file.fileno()).st_size - _LOG_BYTES
            file.seek(max(start, tail))
            text = file.read().decode(errors="replace")
            return text.split("\n", 1)[-1] if tail > start else text
        return ""

    def notes(self) -> list[str]:
        """What the latest start has said about its command, before its first step."""
        with suppress(OSError, UsageError), (self.folder / _LOG).open("rb") as file:
            file.seek(self.record().log_start)
            head = file.read(_LOG_BYTES).decode(errors="replace")
            return list(dict.fromkeys(re.findall(r"^note: (.*)\n", head, re.MULTILINE)))
        return []

    def stop(self) -> None:
        """Ask the run to save and exit. A second call kills it."""
        number = signal.SIGKILL if self.was_stopped() else signal.SIGTERM
        for pid in self.living():
            (self.folder / _STOPPED).touch()
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def resume(self) -> None:
        """Start the same command again, from its last checkpoint."""
        record = self.record()
        if self.is_going() or not record.flags:
            return
        if "--auto-resume" not in record.flags:
            record.flags.append("--auto-resume")
        self._launch(record, len(record.processes))

    def _launch(self, record: Record, processes: int) -> None:
        command = [sys.executable, "-m", supervisor.__name__, str(self.folder / _EXIT)]
        command += [str(processes), sys.executable, "-m", "megatron_ext", "train", *record.flags]
        for name in (_EXIT, _STOPPED, _STORE):
            (self.folder / name).unlink(missing_ok=True)
        with (self.folder / _LOG).open("ab") as log:
            record.log_start = log.tell()
            watcher = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=record.working_folder,
                start_new_session=True,
            )
        assert watcher.stdout is not None
        with watcher.stdout as answer:
            pids = [int(word) for word in answer.readline().split()]
        record.processes = [(pid, _identity(pid)) for pid in pids] or record.processes
        record.supervisor = (watcher.pid, _identity(watcher.pid))
        content = json.dumps({"version": RECORD_VERSION, **asdict(record)}, indent=2)
        write_atomically(self.folder / RECORD, content.encode())


def find_runs(root: Path) -> dict[str, Run]:
    """The runs under `root` by name, the latest to be started first."""
    started = {}
    for path in root.glob(f"*/{RECORD}"):
        with suppress(OSError):  # Somebody is deleting it.
            started[path.parent] = path.stat().st_mtime
    latest_first = sorted(started, key=started.__getitem__, reverse=True)
    return {folder.name: Run(folder) for folder in latest_first}


def model_path(root: Path, name: str) -> str:
    """A run's name, or its folder, stands for its checkpoints. Any other text stays as it is."""
    folder = Path(name) if os.path.exists(name) else root / name
    is_a_run = bool(name) and os.path.exists(folder / RECORD)
    return (is_a_run and Run(folder).record().save) or name


def unused_folder(root: Path, name: str) -> Path:
    """A run's name is its folder's. One that is taken gets a number."""
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(root / each for each in names if not os.path.lexists(root / each))


def page_flags(folder: Path) -> list[str]:
    """What lets the page watch and stop a run."""
    return [f"--metrics-file={folder / metrics_file.NAME}", "--exit-signal-handler"]


def start_run(folder: Path, words: list[str], processes: int, save: str, steps: int | None) -> Run:
    """`words` include the `page_flags`, and a `--save` that names `save`."""
    folder.mkdir(parents=True)
    flags = [*words, f"--dist-url=file://{folder.absolute() / _STORE}"]
    run = Run(folder.absolute())
    record = Record(flags, os.path.abspath(save), working_folder=os.getcwd(), steps=steps)
    run._launch(record, processes)
    return run


def _follow_the_folder(record: Record, folder: Path) -> None:
    """A run that was renamed or copied uses its own files, not those in its old place."""
    metrics = [each for each in record.flags if each.startswith("--metrics-file=")]
    if metrics:
        old = os.path.dirname(metrics[-1].partition("=")[2])
        record.flags = [each.replace(f"{old}/", f"{folder}/") for each in record.flags]
        record.save = record.save.replace(f"{old}/", f"{folder}/")


def _read(path: Path, newest_version: int) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        stored = json.loads(read_text(path))
        version = int(stored["version"])
    except (UsageError, ValueError, KeyError, TypeError):
        return {}
    require_known_version(version, newest_version, path)
    return stored


def _is_alive(process: Process) -> bool:
    pid, identity = process
    return identity is not None and _identity(pid) == identity


def _identity(pid: int) -> str | None:
    """A live process's boot and start time."""
    try:
        # The fields follow the program's name, which is in brackets and can hold any character.
        stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None
    is_zombie = stat[0] == "Z"
    return None if is_zombie else f"{boot} {stat[_START_TIME_FIELD]}"
