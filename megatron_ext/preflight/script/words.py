"""A launcher's words: its own options, and then the command that it starts."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

_PROGRAM = re.compile(
    r"python[\d.]*|torchrun|deepspeed|megatron-ext|srun|mpirun|mpiexec|apptainer|singularity"
    r"|nsys|numactl|bash|sh|env|.+\.(sh|py)"
)


def is_program(word: str) -> bool:
    return "=" not in word and bool(_PROGRAM.fullmatch(os.path.basename(word)))


@dataclass
class LauncherWords:
    options: list[tuple[str, list[str]]]
    """Each name has no leading dashes, and dashes for underscores."""
    command: list[str]

    def has(self, *names: str) -> bool:
        return any(name in names for name, _ in self.options)

    def value(self, *names: str) -> str | None:
        """The last that is given under any of these names."""
        found = [values[-1] for name, values in self.options if name in names and values]
        return found[-1] if found else None

    def count(self, *names: str) -> int | None:
        return last_number(self.value(*names))


def last_number(text: str | None) -> int | None:
    """Of `8`, a range such as `1:8` or `1-8`, or `gpu:h100:8`. Zero counts as none."""
    found = re.search(r"(?:^|[:-])\s*(\d+)\s*$", text or "")
    return int(found[1]) or None if found else None


def read_words(
    words: Sequence[str], switches: Collection[str], pairs: Collection[str] = (), short: str = ""
) -> LauncherWords:
    """Launchers have hundreds of options, so any other takes a value unless a program follows.

    Args:
        switches: The options that take no value.
        pairs: Those that take two.
        short: The letters that can have their value attached, as in -N4.
    """
    options = []
    rest = list(words)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break
        name, equals, attached = word.lstrip("-").partition("=")
        name = name.replace("_", "-")
        if len(word) > 2 and word[1] in short:
            options.append((word[1], [word[2:].removeprefix("=")]))
        elif equals:
            options.append((name, [attached]))
        elif name in pairs:
            options.append((name, rest[:2]))
            del rest[:2]
        elif name in switches or not rest or rest[0].startswith("-") or is_program(rest[0]):
            options.append((name, []))
        else:
            options.append((name, [rest.pop(0)]))
    return LauncherWords(options, rest)
