"""A parsed command: its values, where each came from, and what is wrong with it."""

import dataclasses
import os
import shlex
from argparse import Action, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any

from megatron_ext.arguments.legacy.flags import Release
from megatron_ext.arguments.options import Facts, Range
from megatron_ext.arguments.settings import CHECKPOINT, TYPED, Setting
from megatron_ext.errors import Problem
from megatron_ext.feature import Feature, Task


@dataclass
class Command:
    parser: ArgumentParser
    args: Namespace = field(default_factory=Namespace)
    settings: dict[str, Setting] = field(default_factory=dict)
    """By dest: the setting that won, as the user gave it."""
    pinned: set[str] = field(default_factory=set)
    """Switches that a file sets, even if only to their defaults, for which there is no flag."""
    unanswered: set[str] = field(default_factory=set)
    """Dests that a file leaves as ???. They have been reported."""
    resolved: list[Setting] = field(default_factory=list)
    """The settings that reproduce this command on any machine."""
    older_flags: set[str] = field(default_factory=set)
    """Those that were translated or dropped."""
    dated_by: tuple[Release, str] | None = None
    """The last release that can have run this command, and the flag that shows it."""
    features: list[Feature] = field(default_factory=list)
    """All of them, on or off."""
    opens_files: bool = True
    """Off where a command is judged far from its files."""
    loads_weights: bool = True
    """Off where a command is only judged."""
    future_checkpoint: Any = None
    """The `Checkpoint` that the run would make before it starts, where it is only judged."""
    is_only_planned: bool = False
    """Whether only the model matters, and not what else a run would need."""
    reads_data: bool = True
    """Off where the caller brings the datasets, or needs none."""
    has_callers_step: bool = False
    """Whether the caller's own forward step will read the batches."""
    swapped: dict[str, str] = field(default_factory=dict)
    """The settings that --device cpu has turned off or replaced, and what became of each."""
    problems: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @cached_property
    def actions(self) -> dict[str, Action]:
        return {action.dest: action for action in reversed(self.parser._actions)}

    @property
    def facts(self) -> dict[str, Facts]:
        """By dest, for our own options."""
        return getattr(self.parser, "facts", {})

    @property
    def task(self) -> Task:
        tasks = [each for each in self.features if isinstance(each, Task)]
        return next((task for task in tasks if task.is_on()), tasks[0])

    @property
    def active(self) -> list[Feature]:
        """The features that are on."""
        return [each for each in self.features if each.is_on()]

    def may_read(self, path: str) -> bool:
        """Whether to open a file that defines the model. A plan does, if the file is there."""
        return self.opens_files or (self.is_only_planned and os.path.exists(path))

    def given(self, dest: str) -> bool:
        """Whether the user chose this value, and so whether it may not be changed silently."""
        return dest in self.settings

    def user_wrote(self, dest: str) -> bool:
        """Whether the user's word on this beats a checkpoint's, or an older default."""
        return dest in self.pinned or (self.given(dest) and self.settings[dest].is_written)

    def date(self, last_release: Release, flag: str) -> None:
        self.dated_by = min(self.dated_by or (last_release, flag), (last_release, flag))

    def restore_removed(self) -> None:
        """A provider can remove a flag, but Megatron still reads its attribute."""
        for dest, default in self.own_defaults.items():
            if dest not in self.actions and not hasattr(self.args, dest):
                setattr(self.args, dest, default)

    @property
    def own_defaults(self) -> dict[str, Any]:
        return getattr(self.parser, "own_defaults", {})

    def default(self, dest: str) -> Any:
        """Megatron's or ours, even if a provider has changed it."""
        return self.own_defaults.get(dest, self.parser.get_default(dest))

    def changed(self, dest: str) -> bool:
        """Whether the user gave this a value other than its default."""
        return self.given(dest) and getattr(self.args, dest, None) != self.default(dest)

    def flag(self, dest: str) -> str:
        if dest in self.settings:
            return self.settings[dest].flag
        action = self.actions.get(dest)
        return action.option_strings[0] if action and action.option_strings else dest

    def spell(self, dest: str) -> str:
        """The flag with its value, for a message, and its source unless that is obvious."""
        if dest in self.settings:
            return str(self.settings[dest])
        return f"{self.flag(dest)} {shlex.quote(str(getattr(self.args, dest)))}"

    def set_default(self, **defaults: Any) -> None:
        """Change the values that the user left alone."""
        for dest, value in defaults.items():
            if not self.given(dest):
                setattr(self.args, dest, value)

    def override(
        self, dest: str, value: Any, source: str = TYPED, is_implied: bool = False
    ) -> None:
        """Set a value that counts as the user's, such as one from their checkpoint."""
        setattr(self.args, dest, value)
        self.settings.pop(dest, None)
        if setting := self.setting_for(dest, value):
            self.settings[dest] = dataclasses.replace(setting, source=source, is_implied=is_implied)

    def inherit(self, dest: str, value: Any) -> None:
        """Take a checkpoint's value, unless the user wrote one."""
        if value != getattr(self.args, dest, None) and not self.user_wrote(dest):
            self.override(dest, value, CHECKPOINT)

    def setting_for(self, dest: str, value: Any) -> Setting | None:
        """The flag and words that give `dest` this value. There are none for some defaults."""
        for action in self.parser._actions:
            if action.dest != dest or not action.option_strings or value is None:
                continue
            if isinstance(action, BooleanOptionalAction):
                return Setting(action.option_strings[0 if value else 1])
            if action.nargs != 0:
                return Setting(action.option_strings[0], _as_words(value, action.nargs is None))
            if action.const == value:
                return Setting(action.option_strings[0])
        return None

    def words_for(self, dests: Iterable[str]) -> list[str]:
        """The flags that were given for these, to pass on to another command."""
        return [word for dest in dests if self.given(dest) for word in self.settings[dest].words]

    def refusing(self, dests: str, subject: str) -> Iterator[Problem]:
        """A problem for each of these that the user has changed."""
        for dest in filter(self.changed, dests.split()):
            yield Problem(f"{subject} does not support {self.spell(dest)}.", dest)

    def check_range(self, dest: str, allowed: Range) -> None:
        """A wrong value is also reset, so that the other rules can do arithmetic."""
        value = getattr(self.args, dest, None)
        values = value if isinstance(value, list) else [value]
        if value is not None and not all(each in allowed for each in values):
            self.problems.append(Problem(f"{self.spell(dest)} must be {allowed}.", dest))
            setattr(self.args, dest, self.default(dest))

    def check_own_ranges(self) -> None:
        for dest, facts in self.facts.items():
            if facts.range:
                self.check_range(dest, facts.range)

    def drop(self, dest: str) -> None:
        setattr(self.args, dest, self.default(dest))
        self.settings.pop(dest, None)


def _as_words(value: Any, one_word: bool) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        return (value.name if isinstance(value, Enum) else str(value),)
    words = tuple(word for item in value for word in _as_words(item, True))
    if not one_word:
        return words
    # As --moe-layer-freq and --window-size are written.
    return (f"[{','.join(words)}]" if isinstance(value, list) else ",".join(words),)
