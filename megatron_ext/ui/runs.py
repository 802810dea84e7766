"""Runs on this machine. Each is a folder and its own processes, so it outlives the page."""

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
from megatron_ext.launch.ranks import LAUNCHER_VARIABLES

RECORD, RECORD_VERSION = "run.json", 1
PROGRAM = [sys.executable, "-m", "megatron_ext"]
_LOG_BYTES = 20_000
_FAILURE = re.compile(r"^(rank \d+: )?error: |Traceback \(most recent", re.MULTILINE)
_SECONDS_TO_GENERATE = 600


def _birth(pid: int) -> str | None:
    """What tells a living process from a later one with its number."""
    with suppress(OSError):
        state, *others = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return None if state == "Z" else f"{boot} {others[18]}"
    return None


def _environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if name not in LAUNCHER_VARIABLES}
    return kept | {"PYTHONUNBUFFERED": "1", "GLOO_SOCKET_IFNAME": "lo"}


@dataclass(frozen=True)
class Run:
    folder: Path

    def _record(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads((self.folder / RECORD).read_bytes())
            if record["version"] <= RECORD_VERSION and record["processes"] and record["save"]:
                return record
        return {"processes": [], "save": ""}

    @property
    def checkpoints(self) -> str:
        return self._record()["save"]

    def living(self) -> list[int]:
        return [pid for pid, birth in self._record()["processes"] if birth and _birth(pid) == birth]

    @property
    def state(self) -> str:
        was_stopped = (self.folder / "stopped").exists()
        if self.living():
            return "stopping" if was_stopped else "running"
        if was_stopped:
            return "stopped"
        return "failed" if _FAILURE.search(self.log()) else "ended"

    def stop(self) -> None:
        """It saves and exits. Asked again, it is killed."""
        number = signal.SIGKILL if self.state == "stopping" else signal.SIGTERM
        for pid in self.living():
            (self.folder / "stopped").touch()
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def log(self) -> str:
        with suppress(OSError), (self.folder / "log.txt").open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _LOG_BYTES))
            return file.read().decode(errors="replace")
        return ""

    def losses(self) -> list[tuple[int, float, str]]:
        with suppress(UsageError):
            records = metrics_file.read_metrics(self.folder)
            return [
                (step, loss, event)
                for event in ("train", "validation")
                for step, loss in zip(*metrics_file.series(records, event, "loss"), strict=True)
            ]
        return []


def find_runs(root: Path) -> dict[str, Run]:
    """By name, the newest first."""
    return {path.parent.name: Run(path.parent) for path in sorted(root.glob(f"*/{RECORD}"))[::-1]}


def start_run(root: Path, words: list[str], processes: int, save: str | None) -> Run:
    root.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=root))
    save = os.path.abspath(save or folder / "checkpoints")
    words = [*words, f"--save={save}", f"--metrics-file={folder / metrics_file.NAME}"]
    words += ["--exit-signal-handler", f"--dist-url=file://{folder}/store"]
    started = []
    with (folder / "log.txt").open("ab") as log:
        for rank in range(processes):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": processes}
            process = subprocess.Popen(
                [*PROGRAM, "train", *words],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=_environment() | {name: str(value) for name, value in place.items()},
                start_new_session=True,
            )
            started.append((process.pid, _birth(process.pid)))
    record = {"version": RECORD_VERSION, "flags": words, "save": save, "processes": started}
    write_atomically(folder / RECORD, json.dumps(record, indent=2).encode())
    return Run(folder)


def continuation(checkpoint: str, prompt: str, tokens: str) -> str:
    flags = [f"--load={checkpoint}", f"--prompt={prompt}", f"--max-new-tokens={tokens}"]
    try:
        result = subprocess.run(
            [*PROGRAM, "generate", *flags],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=_environment(),
            timeout=_SECONDS_TO_GENERATE,
        )
    except (subprocess.TimeoutExpired, OSError, ValueError) as error:
        return f"error: {error}"
    return result.stderr[-2000:] if result.returncode else result.stdout.removesuffix("\n")


def too_many(processes: int) -> list[str]:
    """A cluster's recipe would otherwise start its hundreds of ranks here."""
    most = devices.gpu_count() or max(2, os.cpu_count() or 1)
    return [f"this machine can run {most} processes, not {processes}."] * (processes > most)
