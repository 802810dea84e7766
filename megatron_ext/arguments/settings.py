"""A command line as a list of settings, each of which knows where it was written."""

import shlex
from collections.abc import Container, Sequence
from dataclasses import dataclass

TYPED = "command line"


@dataclass(frozen=True)
class Setting:
    """One flag and the words after it. Words before the first flag have an empty `flag`."""

    flag: str
    values: tuple[str, ...] = ()
    source: str = TYPED

    def __str__(self) -> str:
        place = "" if self.source == TYPED else f" ({self.source})"
        return shlex.join([self.flag, *self.values]) + place


def split_words(argv: Sequence[str], known_flags: Container[str] = ()) -> list[Setting]:
    groups: list[list[str]] = [[""]]
    for word in argv:
        name, equals, value = word.partition("=")
        if name in known_flags or (name.startswith("--") and " " not in name):
            groups.append([name, value] if equals else [name])
        else:
            groups[-1].append(word)
    return [Setting(flag, tuple(values)) for flag, *values in groups if flag or values]
