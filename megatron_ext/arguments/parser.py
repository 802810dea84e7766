"""The parser: upstream's arguments, our changes to them, and the user's."""

import argparse
import copy
import difflib
import functools
import os
import sys
from argparse import Action, ArgumentParser
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from megatron.training.argument_utils import ArgumentGroupFactory
from megatron.training.arguments import add_megatron_arguments

from megatron_ext.arguments.groups import EXTRA_CHOICES, OPTION_GROUPS
from megatron_ext.arguments.removal import remove_original_params
from megatron_ext.errors import UsageError

ArgumentsProvider = Callable[[ArgumentParser], ArgumentParser]

# The variables that give some of upstream's flags their defaults.
_READ_BY_UPSTREAM = ("WORLD_SIZE", "LOCAL_RANK")


class Parser(ArgumentParser):
    """Collects bad values instead of stopping at the first."""

    def __init__(self, **options: Any) -> None:
        # "resolve": a flag that a later release adds must not break a provider that defines it.
        options |= {"usage": "%(prog)s FLAGS", "allow_abbrev": False, "conflict_handler": "resolve"}
        super().__init__(**options)
        self.own_defaults: dict[str, Any] = {}
        """From before any provider changed the parser."""
        self.rejected: list[tuple[Action, list[str], str]] = []

    def _get_values(self, action: Action, arg_strings: list[str]) -> Any:
        words = list(arg_strings)
        try:
            return super()._get_values(action, arg_strings)
        except Exception as error:  # Upstream's converters also raise KeyError, SyntaxError...
            self.rejected.append((action, words, _expectation(action, words, error)))
            return argparse.SUPPRESS

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _expectation(action: Action, words: list[str], error: Exception) -> str:
    if action.choices is not None:
        choices = [str(getattr(choice, "name", choice)) for choice in action.choices]
        close = difflib.get_close_matches(words[0], choices, n=1) if words else []
        hint = f" Did you mean {close[0]}?" if close and close != words[:1] else ""
        return f"choose from {', '.join(choices)}.{hint}"
    if action.type in (int, float):
        return "expected a whole number." if action.type is int else "expected a number."
    return f"{getattr(error, 'message', error) or 'not a valid value'}."


def build_parser(provider: ArgumentsProvider | None = None) -> ArgumentParser:
    """The parser of a training run."""
    parser = copy.deepcopy(_base_parser(sys.argv[0], *map(os.getenv, _READ_BY_UPSTREAM)))
    return (provider(parser) if provider else None) or parser


@functools.lru_cache(maxsize=8)
def _base_parser(*_what_it_depends_on: str | None) -> ArgumentParser:
    """Kept, since upstream parses its own source for the help texts, which takes half a second."""
    parser = add_megatron_arguments(Parser(description="Train a GPT with Megatron-LM's flags."))
    for title, options in OPTION_GROUPS.items():
        ArgumentGroupFactory(options).build_group(parser, f"megatron_ext {title}")
    _add_our_choices(parser)
    parser.own_defaults = {action.dest: action.default for action in reversed(parser._actions)}
    return parser


def build_tool_parser(name: str, description: str | None, **groups: type) -> ArgumentParser:
    """The parser of another sub-command, from its dataclasses of options."""
    parser = Parser(prog=f"megatron-ext {name}", description=description)
    for title, options in groups.items():
        ArgumentGroupFactory(options).build_group(parser, title.replace("_", " "))
    _add_our_choices(parser)
    return parser


def borrow_arguments(parser: ArgumentParser, title: str, dests: Collection[str]) -> None:
    """Give a sub-command some of a training run's flags, as they are declared there."""
    group = parser.add_argument_group(title)
    for action in build_parser()._actions:
        if action.dest in dests:
            group._add_action(action)


def _add_our_choices(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("megatron_ext choices")
    for original in [
        each for each in parser._actions if each.choices and each.dest in EXTRA_CHOICES
    ]:
        dest = original.dest
        choices, explanation = EXTRA_CHOICES[dest]
        remove_original_params(parser, dest)
        group.add_argument(
            *original.option_strings,
            dest=dest,
            default=original.default,
            choices=[*(original.choices or ()), *choices],
            help=f"{original.help} {explanation}",
        )
