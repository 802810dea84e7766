"""Judges a command for the cluster that it is meant for, on a machine without a GPU."""

from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from megatron.training.argument_utils import ArgumentGroupFactory

from megatron_ext.arguments.options import Options
from megatron_ext.arguments.parsing import read_command
from megatron_ext.arguments.resolved import as_command_line, as_yaml
from megatron_ext.errors import UsageError
from megatron_ext.preflight.cluster import judge, outside_any_job


@dataclass
class CheckOptions(Options):
    """The flags of check itself. --world-size gives the size of the job."""

    skip_files: bool = False
    """Do not open the data, the tokenizer or the checkpoint."""

    json: bool = False
    """Print the findings as one JSON object."""

    print_command: bool = False
    """Print the equivalent command line in today's flags, and send the findings to stderr."""

    print_config: bool = False
    """Likewise, as YAML for --config."""


@dataclass
class Findings:
    errors: list[str]
    notices: list[str] = field(default_factory=list)
    values: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By flag: each value that is not the default, and its source."""
    data: list[dict[str, Any]] = field(default_factory=list)
    """The tokens and epochs that each split draws from each corpus."""
    world_size: int | None = None
    command: str | None = None
    config: str | None = None


def check(argv: Sequence[str]) -> Findings:
    with outside_any_job():
        try:
            command = read_command(argv, _add_options)
        except UsageError as error:
            return Findings(list(error.problems))
        options = CheckOptions.from_args(command.args)
        for dest in vars(options):
            command.settings.pop(dest, None)
        shares = judge(command, options.skip_files)
    values = {
        setting.flag: {"value": " ".join(setting.values) or True, "source": setting.source}
        for setting in command.resolved
    }
    return Findings(
        command.problems,
        command.notices,
        values,
        [asdict(share) | {"epochs": share.epochs} for share in shares if share.available],
        command.args.world_size,
        as_command_line(command),
        None if command.problems else as_yaml(command),
    )


def _add_options(parser: ArgumentParser) -> ArgumentParser:
    parser.prog, parser.description = "megatron-ext check", __doc__
    ArgumentGroupFactory(CheckOptions).build_group(parser, "check")
    return parser
