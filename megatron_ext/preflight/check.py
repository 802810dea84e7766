"""Judges a command for the cluster that it is meant for, on a machine without a GPU.

--verbose also lists each value, with its source.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from megatron_ext.arguments.options import Options
from megatron_ext.arguments.parsing import read_command
from megatron_ext.arguments.resolved import as_yaml
from megatron_ext.arguments.sub_commands import as_command_line, as_sub_command, take_own_options
from megatron_ext.errors import UsageError
from megatron_ext.preflight.cluster import outside_any_job, validate_for_cluster
from megatron_ext.preflight.run_size import RunSize, run_size
from megatron_ext.preflight.script.options import ScriptOptions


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
    size: RunSize | None = None
    """`None` if the flags have errors, or the model is in a checkpoint that was not opened."""


def check(argv: Sequence[str]) -> Findings:
    with outside_any_job():
        try:
            provider = as_sub_command("check", __doc__, CheckOptions, ScriptOptions)
            command = read_command(argv, provider)
        except UsageError as error:
            return Findings(list(error.problems))
        options = take_own_options(command, CheckOptions)
        verdict = validate_for_cluster(command, options.skip_files)
    values = {
        setting.flag: {"value": " ".join(setting.values) or True, "source": setting.source}
        for setting in command.resolved
    }
    return Findings(
        command.problems,
        command.notices,
        values,
        [asdict(share) | {"epochs": share.epochs} for share in verdict.shares if share.available],
        command.args.world_size,
        as_command_line(command),
        None if command.problems else as_yaml(command),
        run_size(command) if verdict.configs else None,
    )
