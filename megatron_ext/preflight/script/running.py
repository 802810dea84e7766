"""Runs a script among the stand-ins, until it makes a training call, ends, or runs out of time."""

import fcntl
import json
import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.errors import UsageError
from megatron_ext.preflight.script import slurm, stand_in
from megatron_ext.preflight.script.options import ScriptOptions
from megatron_ext.preflight.script.words import LauncherWords

_HERE = Path(__file__).parent
_MOST_SCRIPT_BYTES = 2**20
_KEPT_OUTPUT_BYTES = 4000
_SHOWN_LINES = 10


@dataclass
class TrainingCall:
    program: str
    flags: list[str]
    world_size: int
    reason: str
    """For that world size."""
    folder: str
    environment: dict[str, str]
    skipped: list[str]
    """The commands before it that a stand-in did not run."""


def training_call(options: ScriptOptions, arguments: Sequence[str]) -> TrainingCall:
    script = options.script or ""
    text = _read(script)
    bash = shutil.which("bash")
    if bash is None:
        raise UsageError("--script needs bash on the PATH.")
    with tempfile.TemporaryDirectory(prefix="stand-ins-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        _write_stand_ins(folder, bash)
        (folder / "wanted").write_text(str(options.script_call))
        record = folder / f"call-{options.script_call}.json"
        command = [bash, "--", script, *arguments]
        code, output = _run(command, _environment(folder, text), record, options.script_timeout)
        skipped = []
        with suppress(FileNotFoundError):
            lines = dict.fromkeys((folder / "skipped").read_text().splitlines())
            skipped = [textwrap.shorten(json.loads(line), 80) for line in lines]
        if record.exists():
            return TrainingCall(**json.loads(record.read_text()), skipped=skipped)
        raise UsageError(_why_no_call(options, folder, code, output, skipped))


def _read(script: str) -> str:
    if os.path.exists(script) and not os.path.isfile(script):
        raise UsageError(f"--script {script} is not a file.")
    try:
        with open(script, "rb") as file:
            text = file.read(_MOST_SCRIPT_BYTES).decode(errors="replace")
    except OSError as error:
        raise UsageError(f"--script {script}: {error.strerror}.") from error
    first = text.partition("\n")[0]
    if first.endswith("\r"):
        raise UsageError(f"--script {script} has Windows line ends. Convert it with dos2unix.")
    is_other_language = first.startswith("#!") and not re.search(r"\b(ba|da)?sh\b", first)
    if is_other_language or "\0" in text or script.endswith((".py", ".yaml", ".yml")):
        raise UsageError(
            f"--script {script} is not a bash script. Give the one that starts the job, or the "
            "run's flags themselves. YAML goes to --config."
        )
    return text


def _write_stand_ins(folder: Path, bash: str) -> None:
    (folder / "bin").mkdir()
    (folder / "site").mkdir()
    # Isolated, so that nothing that the script exports changes our own Python.
    code = f"import sys; sys.path.append({str(_HERE.parents[2])!r}); "
    code += f"import {stand_in.__name__} as stand_in; stand_in.main()"
    start = shlex.join([sys.executable, "-I", "-c", code, str(folder)])
    programs = {folder / "bin" / name: name for name in stand_in.PROGRAMS}
    for path, name in (programs | {folder / "stand-in": ""}).items():
        # -p: without BASH_ENV.
        path.write_text(f'#!{bash} -p\nexec {start} {name} "$@"\n')
        path.chmod(0o700)
    if ":" in str(folder) or not os.access(folder / "stand-in", os.X_OK):
        raise UsageError(
            f"--script cannot run its stand-ins in {folder.parent}. Set TMPDIR to another folder."
        )
    shutil.copy(_HERE / "started_python.py", folder / "site" / "sitecustomize.py")
    values = {
        "_mx_folder": str(folder),
        "_mx_programs": f" {' '.join(stand_in.PROGRAMS)} ",
        "_mx_pythons": f" {' '.join(stand_in.PYTHON_PROGRAMS)} ",
    }
    lines = [f"{name}={shlex.quote(value)}" for name, value in values.items()]
    if own := os.environ.get("BASH_ENV"):  # Lmod defines `module` there.
        lines.append(f"[[ ! -f {shlex.quote(own)} ]] || source {shlex.quote(own)}")
    (folder / "guard.bash").write_text("\n".join([*lines, (_HERE / "guard.bash").read_text()]))


def _environment(folder: Path, script: str) -> dict[str, str]:
    """The guard adds the stand-ins to the paths."""
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(stand_in.PREFIX)
    }
    env.pop("POSIXLY_CORRECT", None)  # Bash would not read BASH_ENV.
    if slurm.expects_a_job(script):
        headers = slurm.headers(script)
        job = slurm.job_variables(LauncherWords(headers, []), env)
        env = env | job if headers else job | env
    return env | {"BASH_ENV": str(folder / "guard.bash")}


def _run(
    command: list[str], env: dict[str, str], record: Path, seconds: float
) -> tuple[int | None, str]:
    """Returns the exit code, or `None` if time ran out, and the end of the output."""
    deadline = time.monotonic() + seconds
    # Every process of the script inherits the writing end, so the pipe closes only with the last,
    # even if that is in the background and writes elsewhere. Scripts reuse the low descriptors.
    reader, low = os.pipe()
    writer = fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, 100)
    os.close(low)
    output = b""
    has_ended = False
    with open(reader, "rb", buffering=0) as pipe, _signals_as_exits():
        with open(writer, "wb"):
            process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=writer,
                stderr=writer,
                pass_fds=[writer],
                start_new_session=True,
            )
        try:
            while not (has_ended or record.exists()) and time.monotonic() < deadline:
                if select.select([pipe], [], [], 0.02)[0]:
                    chunk = pipe.read(2**16)
                    has_ended = not chunk
                    output = (output + chunk)[-_KEPT_OUTPUT_BYTES:]
        finally:
            # Not yet waited for, the script still holds its id, so this is its group and no other.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            code = process.wait()
    return code if has_ended else None, output.decode(errors="replace")


@contextmanager
def _signals_as_exits() -> Iterator[None]:
    """The script is in a session of its own, and would outlive a signal that ends this process."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGTERM, signal.SIGHUP] if is_main else []
    fatal = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _why_no_call(
    options: ScriptOptions, folder: Path, code: int | None, output: str, skipped: list[str]
) -> str:
    script = f"--script {options.script}"
    if (folder / "refused").exists():
        line = textwrap.shorten((folder / "refused").read_text(errors="replace"), 120)
        return (
            f"{script} was stopped before this line, which would pass the stand-ins and start a "
            f"real job: {line}\nCall the launcher by its name alone, and export any PATH before."
        )
    calls = len(list(folder.glob("number-*")))
    missing = f"training call {options.script_call}" if calls else "a training call"
    if code is None:
        lines = [
            f"{script} did not reach {missing} in {options.script_timeout:g} s, and was ended. "
            "--script-timeout gives it longer."
        ]
    elif calls:
        lines = [f"{script} ended after training call {calls}. Choose a lower --script-call."]
    else:
        lines = [
            f"{script} ended with exit code {code} before a training call, such as pretrain_gpt.py "
            "or megatron-ext train. Its own arguments go after --."
        ]
    lines += [f"Not run: {command}" for command in skipped[:_SHOWN_LINES]]
    if last := output.strip().splitlines()[-_SHOWN_LINES:]:
        lines += ["Its last output:", *(f"  {line[:200]}" for line in last)]
    return "\n".join(lines)
