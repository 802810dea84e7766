"""A command line as a list of settings, each of which knows where it was written."""

import shlex
from collections.abc import Container, Sequence
from dataclasses import dataclass

TYPED = "command line"
CHECKPOINT = "checkpoint"
CALLER = "the caller's default"
OLD_DEFAULT = "--megatron-version"


@dataclass(frozen=True)
class Setting:
    """One flag and the words after it. Words before the first flag have an empty `flag`."""

    flag: str
    values: tuple[str, ...] = ()
    source: str = TYPED
    is_implied: bool = False
    """Whether it follows from a file that another flag names."""

    @property
    def is_written(self) -> bool:
        """Whether someone wrote this for this run, on the command line or in a file."""
        return self.source not in (CHECKPOINT, CALLER, OLD_DEFAULT) and not self.is_implied

    @property
    def words(self) -> list[str]:
        # Attached, a value such as -1e-3 is not mistaken for a flag.
        if len(self.values) == 1 and self.values[0].startswith("-"):
            return [f"{self.flag}={self.values[0]}"]
        return [self.flag, *self.values]

    def __str__(self) -> str:
        place = "" if self.source == TYPED else f" ({self.source})"
        return shlex.join([self.flag, *self.values]) + place


def split_words(argv: Sequence[str], known_flags: Container[str] = ()) -> list[Setting]:
    groups: list[list[str]] = [[""]]
    for word in argv:
        name, equals, value = word.partition("=")
        if name in known_flags or (name.startswith("--") and " " not in name):
            groups.append([name, value] if equals else [name])
        elif word[:2] in known_flags and word[:2] != "--":  # A short flag with its value: -n5.
            groups.append([word[:2], word[2:]])
        else:
            groups[-1].append(word)
    return [Setting(flag, tuple(values)) for flag, *values in groups if flag or values]
