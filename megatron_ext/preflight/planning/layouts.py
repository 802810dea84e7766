"""A command in other layouts: none at all, and those that the search proposes."""

import itertools
import shlex
from collections.abc import Iterator
from typing import Any

from megatron.training.config import PretrainConfigContainer

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.lengths import global_batch
from megatron_ext.arguments.parsing import read_command
from megatron_ext.preflight.cluster import rewritten, validate_for_cluster
from megatron_ext.preflight.planning import search
from megatron_ext.preflight.planning.memory import PlannedJob
from megatron_ext.rules.layout import PIPELINE_SHAPES

_MOST_TRIED = 60
# What the search chooses, and what cannot stand without some kind of parallelism.
_LAYOUT = f"""
    {PIPELINE_SHAPES} tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size
    expert_model_parallel_size expert_tensor_parallel_size sequence_parallel tp_comm_overlap
    recompute_granularity recompute_method recompute_num_layers recompute_modules
    distribute_saved_activations defer_embedding_wgrad_compute num_distributed_optimizer_instances
    overlap_param_gather_with_optimizer_step overlap_moe_expert_parallel_comm delay_wgrad_compute
    cp_comm_type hierarchical_context_parallel_sizes
"""


def _validated(
    command: Command, changes: dict[str, Any]
) -> tuple[Command, PretrainConfigContainer | None]:
    other = read_command(rewritten(command, changes))
    other.is_only_planned = True
    configs = validate_for_cluster(other, skip_files=True).configs
    return other, configs.final if configs and not other.problems else None


def on_one_gpu(command: Command) -> tuple[Command, PretrainConfigContainer | None]:
    """The command without its layout. It has a config if nothing but the layout was wrong."""
    changes: dict[str, Any] = dict.fromkeys(_LAYOUT.split())
    changes["world_size"] = 1
    if command.given("micro_batch_size"):
        changes["micro_batch_size"] = 1
    if not command.given("step_batch_size_schedule") and not command.given("global_batch_size"):
        changes["global_batch_size"] = global_batch(command.args)
    return _validated(command, changes)


def valid_layouts(
    command: Command, job: PlannedJob, flops: float, cluster: search.Cluster
) -> Iterator[dict[str, Any]]:
    """The fastest first. Each has passed the same check as any command."""
    kept = {"world_size": job.args.world_size}
    if not command.given("step_batch_size_schedule"):
        kept["global_batch_size"] = job.args.global_batch_size
    for layout in itertools.islice(search.layouts(job, flops, cluster), _MOST_TRIED):
        _, final = _validated(command, layout.changes | kept)
        if final is None:
            continue
        changes = {
            d: v for d, v in layout.changes.items() if v != command.default(d) or command.given(d)
        }
        settings = {dest: command.setting_for(dest, value) for dest, value in changes.items()}
        yield {
            "flags": shlex.join(word for each in settings.values() if each for word in each.words),
            "remove": [
                command.flag(d) for d, each in settings.items() if not each and command.changed(d)
            ],
            "peak": layout.peak,
            "seconds_per_step": layout.seconds,
        }
