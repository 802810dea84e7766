"""A parsed command: its values, where each came from, and what is wrong with it."""

import shlex
from argparse import Action, ArgumentParser, Namespace
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from megatron_ext.arguments.settings import TYPED, Setting


@dataclass
class Command:
    parser: ArgumentParser
    args: Namespace = field(default_factory=Namespace)
    settings: dict[str, Setting] = field(default_factory=dict)
    """By dest: the setting that won, as the user gave it."""
    problems: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @cached_property
    def actions(self) -> dict[str, Action]:
        return {action.dest: action for action in reversed(self.parser._actions)}

    def given(self, dest: str) -> bool:
        """Whether the user chose this value, and so whether it may not be changed silently."""
        return dest in self.settings

    def default(self, dest: str) -> Any:
        return self.actions[dest].default if dest in self.actions else None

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
        values = value if isinstance(value, list) else [] if isinstance(value, bool) else [value]
        self.settings[dest] = Setting(self.flag(dest), tuple(map(str, values)), source)

    def drop(self, dest: str) -> None:
        setattr(self.args, dest, self.default(dest))
        self.settings.pop(dest, None)
