"""The parser: upstream's arguments, our changes to them, and the user's."""

import argparse
import copy
import difflib
import functools
import os
import re
import sys
from argparse import Action, ArgumentParser
from collections.abc import Callable, Collection
from dataclasses import fields
from fractions import Fraction
from typing import Any, NoReturn, get_type_hints

from megatron_ext import registry
from megatron_ext.arguments.options import Options, Use
from megatron_ext.arguments.removal import remove_original_params
from megatron_ext.arguments.run_options import EXTRA_CHOICES, OPTION_GROUPS
from megatron_ext.errors import UsageError
from megatron_ext.feature import Task, registered_features

ArgumentsProvider = Callable[[ArgumentParser], ArgumentParser]

# The variables that give some of upstream's flags their defaults.
_READ_BY_UPSTREAM = ("WORLD_SIZE", "LOCAL_RANK")
_REGISTERED = {"tokenizer_type": registry.TOKENIZERS, "optimizer": registry.OPTIMIZERS}


class Parser(ArgumentParser):
    """Collects bad values instead of stopping at the first."""

    def __init__(self, **options: Any) -> None:
        # "resolve": a flag that a later release adds must not break a provider that defines it.
        options |= {"usage": "%(prog)s FLAGS", "allow_abbrev": False, "conflict_handler": "resolve"}
        super().__init__(**options)
        self.own_defaults: dict[str, Any] = {}
        self.own_actions: list[Action] = []
        """These two are from before any provider changed the parser."""
        self.rejected: list[tuple[Action, list[str], str]] = []

    def _get_values(self, action: Action, arg_strings: list[str]) -> Any:
        words = list(arg_strings)
        try:
            return super()._get_values(action, arg_strings)
        except Exception as error:  # Upstream's converters also raise KeyError, SyntaxError...
            self.rejected.append((action, words, _expectation(action, words, error)))
            return argparse.SUPPRESS

    def _get_value(self, action: Action, arg_string: str) -> Any:
        if action.type is int:
            arg_string = _as_whole_number(arg_string)
        return super()._get_value(action, arg_string)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _as_whole_number(word: str) -> str:
    """Configs write them as 500000.0 or 1e6. Any other word is left as it is."""
    if re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d\d?)?", word):
        number = Fraction(word)
        return str(number) if number.is_integer() else word
    return word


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
    registered: Any = (registered_features(), *map(tuple, _REGISTERED.values()))
    variables = map(os.getenv, _READ_BY_UPSTREAM)
    parser = copy.deepcopy(_base_parser(registered, sys.argv[0], *variables))
    return (provider(parser) if provider else None) or parser


@functools.lru_cache(maxsize=8)
def _base_parser(*_cache_key: object) -> ArgumentParser:
    """Kept, since upstream parses its own source for the help texts, which takes half a second."""
    from megatron.training.arguments import add_megatron_arguments  # A tool's parser needs none.

    parser = add_megatron_arguments(Parser(description="Train a GPT with Megatron-LM's flags."))
    for title, options in OPTION_GROUPS.items():
        add_options(parser, f"megatron_ext {title}", options)
    tasks = dict.fromkeys(
        each.task_name for each in registered_features() if issubclass(each, Task)
    )
    # Under a dest that no user's script declares.
    parser.add_argument_group("megatron_ext task").add_argument(
        "--task",
        dest="megatron_ext_task",
        choices=list(tasks),
        help="What the run trains for. By default it pretrains, unless a flag names another task.",
    )
    add_feature_options(parser, Use.TRAIN)
    _add_our_choices(parser)
    parser.own_actions = list(parser._actions)
    parser.own_defaults = {action.dest: action.default for action in reversed(parser._actions)}
    return parser


def add_options(
    parser: ArgumentParser, title: str, options: type, exclude: Collection[str] = ()
) -> None:
    """Declare a dataclass's fields as flags, and keep their facts with the parser."""
    from megatron.training.argument_utils import ArgumentGroupFactory

    if issubclass(options, Options):
        types = get_type_hints(options)
        for field in fields(options):  # Upstream cannot read annotations that are postponed.
            field.type = types[field.name]
        facts = {dest: each for dest, each in options.facts().items() if dest not in exclude}
        vars(parser).setdefault("facts", {}).update(facts)
    ArgumentGroupFactory(options, exclude=list(exclude)).build_group(parser, title)


def feature_dests(use: Use) -> list[str]:
    """Those of the features' options that one kind of command takes."""
    groups = [feature.options for feature in registered_features() if feature.options]
    return [dest for each in groups for dest, facts in each.facts().items() if use in facts.uses]


def add_feature_options(parser: ArgumentParser, use: Use) -> None:
    """Declare those options, as far as the parser lacks them."""
    declared = {action.dest for action in parser._actions}
    new = set(feature_dests(use)) - declared
    for feature in registered_features():
        if feature.options and new & feature.options.facts().keys():
            others = feature.options.facts().keys() - new
            add_options(parser, f"megatron_ext {feature.name}", feature.options, others)


def build_tool_parser(name: str, description: str | None, **groups: type) -> ArgumentParser:
    """The parser of another sub-command, from its dataclasses of options."""
    from megatron_ext.arguments.tool_flags import add_tool_flags

    parser = Parser(prog=f"megatron-ext {name}", description=description)
    for title, options in groups.items():
        add = add_tool_flags if issubclass(options, Options) else add_options
        add(parser, title.replace("_", " "), options)
    parser.add_argument("--plugin", action="append", help="Python code to import first.")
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
    for action in parser._actions:
        if action.choices and action.dest in _REGISTERED:
            action.choices = [*dict.fromkeys([*action.choices, *_REGISTERED[action.dest]])]
    originals = [each for each in parser._actions if each.choices and each.dest in EXTRA_CHOICES]
    for original in originals:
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
