"""A command as the cluster that it is meant for would see it, on a machine without a GPU."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from megatron_ext.arguments import connections
from megatron_ext.arguments.command import Command
from megatron_ext.arguments.resolved import resolved_settings
from megatron_ext.checkpoints.stored_args import apply_checkpoint_args
from megatron_ext.compat.quiet import quiet_megatron
from megatron_ext.data.blends import Share
from megatron_ext.errors import collecting
from megatron_ext.job.inputs import open_inputs
from megatron_ext.job.start import prepare
from megatron_ext.launch.environment import restoring_environment
from megatron_ext.launch.machine import Machine
from megatron_ext.launch.ranks import LAUNCHER_VARIABLES
from megatron_ext.rules.upstream import Configs
from megatron_ext.rules.values import check_ranges, conflicts, malformed_blends


@contextmanager
def outside_any_job() -> Iterator[None]:
    """This shell may be inside some allocation, but not inside the job that is judged."""
    with restoring_environment(), quiet_megatron(), ExitStack() as stack:
        # Validating --deterministic-mode turns this on for the whole process.
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        for name in LAUNCHER_VARIABLES:
            os.environ.pop(name, None)
        yield


def rewritten(command: Command, changes: Mapping[str, Any]) -> list[str]:
    """A validated command's words, with other values by dest. `None` leaves a flag out."""
    actions = command.parser._option_string_actions
    kept = [each for each in command.resolved if actions[each.flag].dest not in changes]
    new = filter(None, (command.setting_for(dest, value) for dest, value in changes.items()))
    return [word for setting in [*kept, *new] for word in setting.words]


@dataclass
class Verdict:
    configs: Configs | None = None
    """`None` if the command has problems, or its model is in a checkpoint that was not opened."""
    shares: list[Share] = field(default_factory=list)
    """What it draws from each corpus."""


def validate_for_cluster(
    command: Command, skip_files: bool, cluster: Machine | None = None
) -> Verdict:
    """Adds to the command's problems and notices. By default, the cluster has everything."""
    args = command.args
    command.loads_weights = False
    if not command.given("world_size"):
        args.world_size = _smallest_world(command)
        command.notices.append(
            f"assuming a world size of {args.world_size}, the smallest that this layout allows. "
            "--world-size gives the real one."
        )
    if command.is_only_planned and args.use_checkpoint_args:
        apply_checkpoint_args(command)
        args.use_checkpoint_args = False
    if skip_files and args.use_checkpoint_args and not args.num_layers:
        check_ranges(command)
        command.problems += [*conflicts(command), *malformed_blends(command)]
        command.resolved = resolved_settings(command)
        command.notices.append(
            "the model is in the checkpoint, so --skip-files judges only ranges and conflicts."
        )
        return Verdict()
    if skip_files:
        _leave_files_closed(command)
    if args.fine_grained_activation_offloading and "NVTE_CPU_OFFLOAD_V1" not in os.environ:
        # Transformer Engine reads it on import, which is too early for the launcher to set it.
        command.notices.append("activation offloading needs NVTE_CPU_OFFLOAD_V1=1 in the job.")
        os.environ["NVTE_CPU_OFFLOAD_V1"] = "1"
    on_cpu = args.device == "cpu"
    if not on_cpu:
        command.notices += _refused_connections(command)
    machine = Machine(gpus=0, transformer_engine=False) if on_cpu else cluster or Machine.cluster()
    configs = None
    with collecting(command.problems):
        configs = prepare(command, machine)
    args.local_rank = 0  # The rank that reads the data.
    inputs = None if skip_files else open_inputs(command, configs)
    return Verdict(configs, inputs.shares if inputs else [])


def _refused_connections(command: Command) -> Iterator[str]:
    """Only notices, since the job may be started with another value than this shell has."""
    args, name = command.args, connections.VARIABLE
    value = os.environ.get(name)
    if value == "1" and (args.use_megatron_fsdp or args.use_torch_fsdp2):
        yield f"{name}=1 is set, and FSDP refuses to start with it. Unset it in the job."
    elif value not in (None, "1") and connections.upstream_wants_one(vars(args)):
        yield (
            f"{name}={value} is set. Before Blackwell, tensor and context parallelism refuse to "
            "start with that. Unset it in the job."
        )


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
    args = command.args
    command.opens_files = False
    if args.data_args_path:
        args.data_args_path = None
        args.data_path = args.data_path or ["unread"]
    if args.per_split_data_args_path:
        args.per_split_data_args_path = None
        args.train_data_path = ["unread"]
    args.per_dataset_sequences_path = args.te_precision_config_file = None
    if args.use_checkpoint_args:
        args.use_checkpoint_args = False
        command.notices.append("--skip-files: the flags are judged without the checkpoint's.")
