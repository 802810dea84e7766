"""A command written out again: in today's flags, with nothing left to look up."""

import yaml

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.settings import Setting
from megatron_ext.arguments.yaml.files import CONFIG_VERSION
from megatron_ext.arguments.yaml.interpolation import escape

HEADING = "# A resolved megatron_ext config. --config runs it again."

# These have done their work, or describe one process and not the run.
_LEFT_OUT = (
    "config",
    "yaml_cfg",
    "megatron_version",
    "rank",
    "local_rank",
    "world_size",
    "dist_url",
)


def resolved_settings(command: Command) -> list[Setting]:
    """To be taken before the command is fitted to a machine, so that it suits any."""
    flags = command.parser._option_string_actions
    return [
        setting
        for dest, setting in command.settings.items()
        if dest not in _LEFT_OUT and setting.flag in flags
    ]


def as_yaml(command: Command) -> str:
    content: dict[str, object] = {"config_version": CONFIG_VERSION}
    for setting in command.resolved:
        values = [escape(value) for value in setting.values]
        takes_one = command.parser._option_string_actions[setting.flag].nargs is None
        content[setting.flag.lstrip("-")] = values[0] if takes_one else values or True
    heading = f"{HEADING} World size: {command.args.world_size}.\n"
    return heading + yaml.safe_dump(
        content, sort_keys=False, default_flow_style=False, allow_unicode=True
    )
