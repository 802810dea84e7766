"""A parsed command: its values, where each came from, and what is wrong with it."""

import dataclasses
import shlex
from argparse import Action, ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any

from megatron_ext.arguments.legacy.flags import Release
from megatron_ext.arguments.settings import TYPED, Setting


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
    final: Any = None
    """Once validated: a copy of its config, with the values that `pretrain()` will derive."""
    opens_files: bool = True
    """Off where a command is judged far from its files."""
    has_callers_step: bool = False
    """Whether the caller's own forward step will read the batches."""
    read_once: dict[str, Any] = field(default_factory=dict)
    """What has been read from its files, and is needed again."""
    problems: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @cached_property
    def actions(self) -> dict[str, Action]:
        return {action.dest: action for action in reversed(self.parser._actions)}

    def given(self, dest: str) -> bool:
        """Whether the user chose this value, and so whether it may not be changed silently."""
        return dest in self.settings

    def has_say(self, dest: str) -> bool:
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

    def adapt(self, **defaults: Any) -> None:
        """Change the values that the user left alone."""
        for dest, value in defaults.items():
            if not self.given(dest):
                setattr(self.args, dest, value)

    def choose(self, dest: str, value: Any, source: str = TYPED) -> None:
        """Set a value that counts as the user's, such as one from their checkpoint."""
        setattr(self.args, dest, value)
        self.settings.pop(dest, None)
        if setting := self.setting_for(dest, value):
            self.settings[dest] = dataclasses.replace(setting, source=source)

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
