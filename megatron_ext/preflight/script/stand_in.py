"""The program that a script finds on its PATH as torchrun, python, srun and the others.

It unwraps launchers until it reaches a command. A training call is written down and never started.
Any other command really runs, once, on this machine.
"""

import hashlib
import itertools
import json
import os
import re
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

from megatron_ext.preflight.script import slurm
from megatron_ext.preflight.script.launchers import LAUNCHERS
from megatron_ext.preflight.script.words import LauncherWords, is_program, last_number

# These start a command in some way that does not change its flags.
_WRAPPERS = ("apptainer", "singularity", "nsys", "numactl")
# These would act on other machines or on real jobs, or start a command where no stand-in is.
_NEVER_RUN = ("ssh", "pdsh", "clush", "salloc", "scancel", "docker", "podman", "tmux", "screen")
PYTHON_PROGRAMS = ("python", "python3", "torchrun", "deepspeed", "megatron-ext")
PROGRAMS = sorted({*PYTHON_PROGRAMS, *LAUNCHERS, *_WRAPPERS, *_NEVER_RUN, "sbatch", "scontrol"})

PREFIX = "MEGATRON_EXT_SCRIPT_"
"""Of the variables through which one stand-in informs the next."""
STARTED_PYTHON = "started-python"
"""The name under which a Python that was called by its path asks what to do."""
CARRY_ON = 77
"""The answer to that, as an exit code, if it is no training call."""

_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "deepspeed.launcher.runner": "deepspeed",
    "megatron_ext": "megatron-ext",
}
_LENGTHS = {"--train-iters", "--train-samples", "--train-epochs"}
_PATIENCE_SECONDS = 10


def training_flags(program: str, words: list[str]) -> list[str] | None:
    """The flags of a Python program, if it is a run. A fork's script can have any name."""
    name = os.path.basename(program).removesuffix(".py")
    if name == "megatron-ext":
        task = {"train": [], "ptune": ["--task", "ptune"]}.get(words[0] if words else "")
        return None if task is None else [*words[1:], *task]
    flags = {word.partition("=")[0].replace("_", "-") for word in words}
    is_named_so = re.search(r"(?<![a-z])((pre)?train|finetune|sft)(?![a-z]|.token)", name)
    is_run = (
        re.fullmatch(r"pretrain_(gpt|hybrid|mamba|retro)", name)
        or ("--micro-batch-size" in flags and flags & {"--lr", *_LENGTHS})
        or (is_named_so and flags & {"--config", "--yaml-cfg", "--num-layers", *_LENGTHS})
    )
    return words if is_run else None


def python_program(words: list[str]) -> list[str]:
    """The script or module among Python's words, and its own. Nothing for -c or a prompt."""
    rest = list(words)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if module := re.fullmatch(r"-[bBdEIOPqsSuv]*m(.*)", word):
            rest = [module[1], *rest] if module[1] else rest
            return [_MODULES.get(rest[0], rest[0]), *rest[1:]] if rest else []
        if re.match(r"-[bBdEIOPqsSuv]*c|-$", word):
            return []
        if word in ("-W", "-X"):
            del rest[:1]
    return rest


class StandIn:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.env = dict(os.environ)

    def start(self, command: list[str]) -> NoReturn:
        if not command:
            sys.exit("a launcher was given no command.")
        program, *words = command
        name = os.path.basename(program)
        if name in LAUNCHERS:
            self._launch(name, words)
        elif name == "sbatch":
            self._sbatch(words)
        elif name == "scontrol" and words[:2] in (["show", "hostnames"], ["show", "hostname"]):
            hosts = words[2] if words[2:] else self.env.get("SLURM_JOB_NODELIST", "127.0.0.1")
            print(*hosts.split(","), sep="\n")
            sys.exit(0)
        elif name in _WRAPPERS:
            inner = list(itertools.dropwhile(lambda word: not is_program(word), words))
            self.start(inner) if inner else self._skip(command)
        elif name in (*_NEVER_RUN, "scontrol"):
            self._skip(command)
        elif name == "env" and words and not words[0].startswith("-"):
            while words[1:] and re.match(r"\w+=", words[0]):
                variable, _, value = words.pop(0).partition("=")
                self.env[variable] = value
            self.start(words)
        self._intercept(command)
        if name == STARTED_PYTHON:
            sys.exit(CARRY_ON)
        self._really_run(command)

    def _intercept(self, command: list[str]) -> None:
        """Returns if the command is neither a run nor a launcher that is written in Python."""
        if re.fullmatch(rf"python[\d.]*|{STARTED_PYTHON}", os.path.basename(command[0])):
            command = python_program(command[1:])
        elif not command[0].endswith((".py", "megatron-ext")):
            return
        if not command:
            return
        program, *words = command
        if os.path.basename(program) in LAUNCHERS:
            self.start(command)
        flags = training_flags(program, words)
        if flags is not None:
            self._record(program, flags)

    def _launch(self, name: str, words: list[str]) -> NoReturn:
        launch = LAUNCHERS[name](words, self.env)
        self.env |= launch.variables
        self.env |= {f"{PREFIX}PROCESSES": str(launch.processes), f"{PREFIX}REASON": launch.reason}
        if launch.trains_or_nothing:
            self._intercept(launch.command)
            self._skip([name, *words])
        self.start(launch.command)

    def _sbatch(self, words: list[str]) -> NoReturn:
        asked = slurm.slurm_words(words)
        wrapped = asked.value("wrap")
        try:
            text = wrapped or (
                Path(asked.command[0]).read_text() if asked.command else sys.stdin.read()
            )
        except (OSError, UnicodeError) as error:
            sys.exit(f"sbatch: {error}")
        options = LauncherWords(slurm.headers(text) + asked.options, [])
        self.env |= slurm.job_variables(options, self.env)
        self._really_run(["bash", *(asked.command or ["-c", text])])

    def _skip(self, command: list[str]) -> NoReturn:
        with (self.folder / "skipped").open("a") as skipped:
            print(json.dumps(shlex.join(command)), file=skipped)
        sys.exit(0)

    def _record(self, program: str, flags: list[str]) -> NoReturn:
        try:
            folder = os.getcwd()
        except FileNotFoundError:
            sys.exit(f"{program} is called in a folder that has been deleted.")
        number = self._take_a_number()
        if number < int((self.folder / "wanted").read_text()):
            sys.exit(0)
        exported = last_number(self.env.get("WORLD_SIZE"))
        reason = "the variable WORLD_SIZE" if exported else "no launcher"
        call = {
            "program": program,
            "flags": flags,
            "world_size": int(self.env.get(f"{PREFIX}PROCESSES", exported or 1)),
            "reason": self.env.get(f"{PREFIX}REASON", reason),
            "folder": folder,
            "environment": self.env,
        }
        draft = self.folder / f"call-{number}"
        draft.write_text(json.dumps(call))
        draft.rename(draft.with_suffix(".json"))
        # The script must not go on as if it had trained. Its process group is ended meanwhile.
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self.folder.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        os.killpg(0, signal.SIGKILL)  # It has made another group, as with setsid or timeout.
        sys.exit(1)

    def _take_a_number(self) -> int:
        """Calls in the background can arrive together."""
        number = 1
        while True:
            try:
                (self.folder / f"number-{number}").touch(exist_ok=False)
                return number
            except FileExistsError:
                number += 1

    def _really_run(self, command: list[str]) -> NoReturn:
        program, *words = command
        program = program.removeprefix(f"{self.folder}/bin/")  # As from `which python`.
        for variable, ours in (("PATH", "bin"), ("PYTHONPATH", "site")):
            entries = [
                str(self.folder / ours),
                *filter(None, self.env.get(variable, "").split(":")),
            ]
            self.env[variable] = ":".join(dict.fromkeys(entries))
        found = [shutil.which(program, path=each) for each in self.env["PATH"].split(":")[1:]]
        real = [each for each in dict.fromkeys(found) if each]
        # A shim such as pyenv's looks for Python on the PATH in its turn, and so comes back here.
        digest = hashlib.sha256(repr(words).encode()).hexdigest()
        earlier, _, tries = self.env.get(f"{PREFIX}TRIED", "").partition(" ")
        is_python = os.path.basename(program).startswith("python")
        tried = int(tries) if is_python and earlier == digest else 0
        self.env[f"{PREFIX}TRIED"] = f"{digest} {tried + 1}"
        if real[tried:]:
            command = [real[tried], *words]
        elif is_python:  # The cluster's own is not on this machine.
            command = [sys.executable, *words]
        elif os.path.basename(program) == "megatron-ext":
            command = [sys.executable, "-m", "megatron_ext", *words]
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited.
        try:
            os.execve(command[0], command, self.env)
        except OSError as error:
            print(f"{program}: {error.strerror}", file=sys.stderr)
            sys.exit(127)


def main() -> NoReturn:
    folder, *command = sys.argv[1:]
    StandIn(Path(folder)).start(command)
