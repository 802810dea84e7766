"""Taking arguments out of an `argparse` parser."""

import difflib
from argparse import Action, ArgumentParser
from collections.abc import Iterable


def remove_original_params(parser: ArgumentParser, names: str | Iterable[str]) -> None:
    """Remove arguments from parsing and from `--help`, so that they can be defined afresh.

    A name is a dest (`"num_layers"`), which removes every flag that sets it, or an option string
    (`"--num-layers"`), which removes that flag and its aliases. An unknown name is a `ValueError`,
    and then nothing is removed.
    """
    names = [names] if isinstance(names, str) else list(names)
    doomed = {action for name in names for action in _actions_named(parser, name)}
    for action in doomed:
        for option in action.option_strings:
            del parser._option_string_actions[option]
        parser._actions.remove(action)
        parser._defaults.pop(action.dest, None)
        for group in [*parser._action_groups, *parser._mutually_exclusive_groups]:
            if action in group._group_actions:
                group._group_actions.remove(action)
    # argparse cannot print the usage of an empty exclusive group.
    exclusive = parser._mutually_exclusive_groups
    exclusive[:] = [group for group in exclusive if group._group_actions]


def _actions_named(parser: ArgumentParser, name: str) -> list[Action]:
    option = name if name.startswith("-") else "--" + name.replace("_", "-")
    actions = [action for action in parser._actions if action.dest == name]
    actions = actions or [action for action in parser._actions if option in action.option_strings]
    if not actions:
        close = difflib.get_close_matches(option, parser._option_string_actions, n=1)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise ValueError(f"the parser has no argument {name!r}{hint}")
    return actions
