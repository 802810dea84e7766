"""Judges a command for the cluster that it is meant for, on a machine without a GPU."""

import math
import os
from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from megatron.training.argument_utils import ArgumentGroupFactory

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.machine import Machine
from megatron_ext.arguments.options import Options
from megatron_ext.arguments.parsing import read_command
from megatron_ext.arguments.ranks import LAUNCHER_VARIABLES
from megatron_ext.arguments.resolved import as_command_line, as_yaml, resolved_settings
from megatron_ext.arguments.rules import conflicts, out_of_range
from megatron_ext.compat.quiet import quiet_megatron
from megatron_ext.data.blends import Share
from megatron_ext.errors import UsageError
from megatron_ext.training.files import open_files
from megatron_ext.training.job import prepare
from megatron_ext.training.process import restoring_environment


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
    with restoring_environment(), quiet_megatron():
        # This shell may be inside some allocation, but not inside the job that is judged.
        for name in LAUNCHER_VARIABLES:
            os.environ.pop(name, None)
        try:
            command = read_command(argv, _add_options)
        except UsageError as error:
            return Findings(list(error.problems))
        options = CheckOptions.from_args(command.args)
        for dest in vars(options):
            command.settings.pop(dest, None)
        shares = _judge(command, options)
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


def _judge(command: Command, options: CheckOptions) -> list[Share]:
    args = command.args
    if not command.given("world_size"):
        args.world_size = _smallest_world(command)
        command.notices.append(
            f"assuming a world size of {args.world_size}, the smallest that this layout allows. "
            "--world-size gives the real one."
        )
    if options.skip_files and args.use_checkpoint_args and not args.num_layers:
        command.problems += out_of_range(command)
        command.problems += conflicts(command)
        command.resolved = resolved_settings(command)
        command.notices.append(
            "the model is in the checkpoint, so --skip-files judges only ranges and conflicts."
        )
        return []
    if options.skip_files:
        _leave_files_closed(command)
    if args.fine_grained_activation_offloading and "NVTE_CPU_OFFLOAD_V1" not in os.environ:
        # Transformer Engine reads it on import, which is too early for the launcher to set it.
        command.notices.append("activation offloading needs NVTE_CPU_OFFLOAD_V1=1 in the job.")
        os.environ["NVTE_CPU_OFFLOAD_V1"] = "1"
    on_cpu = args.device == "cpu"
    machine = Machine(gpus=0, transformer_engine=False) if on_cpu else Machine.cluster()
    config = prepare(command, machine)
    args.local_rank = 0  # The rank that reads the data.
    return [] if options.skip_files else open_files(command, config).shares


def _smallest_world(command: Command) -> int:
    def size(dest: str, default: int = 1) -> int:
        return max(1, getattr(command.args, dest) or default)

    tensor = size("tensor_model_parallel_size")
    dense = size("tensor_parallel_num_weight_shards", tensor) * size("context_parallel_size")
    experts = size("expert_tensor_parallel_size", tensor) * size("expert_model_parallel_size")
    stage = math.lcm(dense, experts) if command.args.num_experts else dense
    return (
        stage * size("pipeline_model_parallel_size") * size("num_distributed_optimizer_instances")
    )


def _leave_files_closed(command: Command) -> None:
    """Upstream's validation would read these."""
    args, command.opens_files = command.args, False
    if args.retro_project_dir:
        command.notices.append("--skip-files: usual values stand in for the Retro project's.")
    if args.data_args_path:
        args.data_args_path, args.data_path = None, args.data_path or ["unread"]
    if args.per_split_data_args_path:
        args.per_split_data_args_path, args.train_data_path = None, ["unread"]
    args.per_dataset_sequences_path = args.te_precision_config_file = None
    if args.use_checkpoint_args:
        args.use_checkpoint_args = False
        command.notices.append("--skip-files: the flags are judged without the checkpoint's.")
