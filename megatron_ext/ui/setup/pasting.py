"""Finds the training command in a pasted text: a command line, bare flags, or a whole script."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field

from megatron_ext.errors import UsageError
from megatron_ext.preflight.script.words import read_words
from megatron_ext.ui.setup.bash import UNKNOWN, Script

_SUB_COMMANDS = ("train", "check", "plan", "rehearse")
_TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
_TRAINS = re.compile(r"--(micro.batch.size|config|yaml.cfg|hf.model|num.layers|data.path)(=.*)?")
_OF_TORCHRUN = re.compile(r"--(nproc.per.node|nnodes)\b")
_GPT = re.compile(r"pretrain_(gpt|hybrid|mamba|retro)\.py")
_NO_GPT = re.compile(r"pretrain_(bert|t5|vlm|ict|vision).*")


@dataclass
class Call:
    flags: list[str]
    launcher: list[str] = field(default_factory=list)
    """The words before the program."""
    left_out: list[str] = field(default_factory=list)
    """What else the text does that can matter to the run, and that a form cannot hold."""

    @property
    def world_size(self) -> str:
        """Empty without torchrun. Unless it is a number, the form marks it."""
        starts = [n for n, word in enumerate(self.launcher) if os.path.basename(word) in _TORCHRUN]
        if not starts:
            return ""
        options = read_words(self.launcher[starts[-1] + 1 :], ["standalone", "m", "use-env"])
        if unknown := [word for word in options.command if UNKNOWN.search(word)]:
            return unknown[0]
        sizes = options.value("nnodes") or "1", options.value("nproc-per-node") or "1"
        if all(map(str.isdecimal, sizes)):
            return str(int(sizes[0]) * int(sizes[1]))
        return " x ".join(sizes)


def training_call(text: str) -> Call:
    script = Script(text)
    commands: list[list[str]] = []
    for words in script.commands():
        if commands and words[0].startswith("--"):  # Flags, one to a line, without backslashes.
            commands[-1] += words
        else:
            commands.append(words)
    calls = [call for words in commands if (call := _as_call(words))]
    if len(calls) > 1:
        raise UsageError("the text has several training commands. Paste one of them.")
    call = calls[0] if calls else _from_groups(script)
    call.left_out += _surroundings(commands)
    call.left_out += [f"export {name}" for name in script.shell.exported]
    return call


def _as_call(words: list[str]) -> Call | None:
    if words[0].startswith("--"):
        return Call(words)
    if words[0] in ("echo", "printf"):
        return None
    for place, word in enumerate(words):
        name, launcher, rest = os.path.basename(word), words[:place], words[place + 1 :]
        if name in ("megatron-ext", "megatron_ext"):
            return Call(rest[1:], launcher) if rest and rest[0] in _SUB_COMMANDS else None
        is_a_program = name.endswith(".py") and not name.startswith("-")
        is_a_wrapper = "".join(rest[:1]).endswith(".py")
        if not is_a_program or is_a_wrapper:
            continue
        if _NO_GPT.fullmatch(name):
            raise UsageError(f"{name} does not train a GPT, and megatron_ext trains nothing else.")
        if name.startswith("pretrain_") or any(map(_TRAINS.fullmatch, rest)):
            return Call(rest, launcher, [] if _GPT.fullmatch(name) else [word])
    return None


def _from_groups(script: Script) -> Call:
    """For only that part of a script which defines its groups of flags."""
    call = Call([])
    for name in script.shell.flag_groups:
        value = script.variables.get(name, [])
        words = value if len(value) > 1 else " ".join(value).split()
        if any(map(_OF_TORCHRUN.match, words)):
            call.launcher = ["torchrun", *words]
        elif "".join(words).startswith("--"):
            call.flags += words
        else:  # It is unknown. In front, it is not taken for another flag's value.
            call.flags[:0] = words
    if not call.flags:
        raise UsageError("the text has no training command, and no flags.")
    return call


def _surroundings(commands: list[list[str]]) -> Iterator[str]:
    for words in commands:
        if words[0] in ("cd", "pushd", "source", ".") or (words[0] == "export" and words[1:]):
            yield shlex.join(words)
