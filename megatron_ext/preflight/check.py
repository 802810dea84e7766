"""Judges a command for the cluster that it is meant for, on a machine without a GPU."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from megatron_ext.arguments.options import Options
from megatron_ext.arguments.parser import as_sub_command
from megatron_ext.arguments.parsing import read_command, take_own_options
from megatron_ext.arguments.resolved import as_command_line, as_yaml
from megatron_ext.errors import UsageError
from megatron_ext.preflight.cluster import outside_any_job, validate_for_cluster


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
    """Print it as YAML for --config instead."""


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
            command = read_command(argv, as_sub_command("check", __doc__, CheckOptions))
        except UsageError as error:
            return Findings(list(error.problems))
        options = take_own_options(command, CheckOptions)
        shares = validate_for_cluster(command, options.skip_files).shares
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
