"""For the sub-commands that take all of a training run's flags, and some of their own."""

import shlex
from argparse import ArgumentParser

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import Options
from megatron_ext.arguments.parser import ArgumentsProvider, add_options


def as_sub_command(name: str, description: str | None, *groups: type) -> ArgumentsProvider:
    """For a sub-command that takes a training run's flags, and these of its own."""

    def provide(parser: ArgumentParser) -> ArgumentParser:
        parser.prog = f"megatron-ext {name}"
        parser.description = description
        for options in groups:
            add_options(parser, name, options)
        return parser

    return provide


def take_own_options[T: Options](command: Command, kind: type[T]) -> T:
    """A sub-command's options, which are then no part of the training command that it judges."""
    for dest, facts in kind.facts().items():
        if facts.range:
            command.check_range(dest, facts.range)
        command.settings.pop(dest, None)
    return kind.from_args(command.args)


def as_command_line(command: Command) -> str:
    words = [word for setting in command.resolved for word in setting.words]
    return shlex.join(["pretrain_gpt.py", *words])
