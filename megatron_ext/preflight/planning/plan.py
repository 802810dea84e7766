"""Count a command's parameters, FLOPs, memory and GPU-hours, on a machine without a GPU."""

import dataclasses
import io
import itertools
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from typing import Any

from megatron.training.config import PretrainConfigContainer
from megatron.training.theoretical_memory_usage import report_theoretical_memory
from megatron.training.training import num_floating_point_operations

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import Options, flag_of, option
from megatron_ext.arguments.parsing import read_command
from megatron_ext.arguments.run_options import mtp_has_own_tables
from megatron_ext.arguments.sub_commands import as_sub_command, take_own_options
from megatron_ext.errors import UsageError
from megatron_ext.preflight.cluster import outside_any_job, validate_for_cluster
from megatron_ext.preflight.planning import search
from megatron_ext.preflight.planning.activations import Activations
from megatron_ext.preflight.planning.inventory import take_inventory
from megatron_ext.preflight.planning.layouts import on_one_gpu, valid_layouts
from megatron_ext.preflight.planning.memory import PlannedJob
from megatron_ext.preflight.planning.vocabulary import vocabulary
from megatron_ext.preflight.run_size import run_size
from megatron_ext.preflight.script.options import ScriptOptions
from megatron_ext.rules.support import has_delta_net
from megatron_ext.rules.values import DATA_SOURCES
from megatron_ext.toolkit.adapters import freezes_base

GB = 2**30
# The rest goes to the CUDA context, NCCL's buffers and the allocator's gaps.
USABLE_SHARE = 0.9
_H100_TFLOPS = 989
_ANY_LENGTH = {"train_samples": 10**12, "train_iters": 10**9}


@dataclass
class PlanOptions(Options):
    """The flags of plan itself. --world-size gives the size of the job."""

    gpu_memory_gb: float = option(80, above=0)
    """The memory of one GPU, in units of 2^30 bytes."""

    json: bool = False
    """Print the plan as one JSON object."""

    search: bool = False
    """Rank the layouts, micro-batches and recomputations that fit. The command's own layout need
    not be valid."""

    search_results: int = option(5, above=0)
    """How many of them to show."""

    gpus_per_node: int = option(8, above=0)
    """For step times and GPU-hours, as are --peak-tflops (by default an H100's) and the next
    two."""

    node_bandwidth_gb: float = option(300, above=0)
    """What one GPU can send each second within its node."""

    network_bandwidth_gb: float = option(50, above=0)
    """What one GPU can send each second to another node."""


def _read(argv: Sequence[str]) -> tuple[Command, PlanOptions]:
    provider = as_sub_command("plan", __doc__, PlanOptions, ScriptOptions)
    stand_ins = list(_stand_ins(read_command(argv, provider)))
    command = read_command([*argv, *stand_ins], provider)
    command.is_only_planned = True
    return command, take_own_options(command, PlanOptions)


def _stand_ins(command: Command) -> Iterator[str]:
    """For the flags that only training needs, so that they can be left out."""
    args = command.args
    if not args.lr:
        yield "--lr=1"
    if not (args.train_iters or args.train_samples or args.train_epochs):
        in_samples = args.lr_decay_samples or args.lr_warmup_samples or args.lr_wsd_decay_samples
        dest = "train_samples" if in_samples else "train_iters"
        yield f"{flag_of(dest)}={_ANY_LENGTH[dest]}"
    if not command.task.needs_data_path():  # Such a task brings its own data and tokenizer.
        return
    if not any(getattr(args, dest) for dest in DATA_SOURCES):
        yield "--mock-data"
    if not (args.tokenizer_type or args.use_checkpoint_args):
        yield "--tokenizer-type=NullTokenizer"
        if args.padded_vocab_size and not args.vocab_size:
            yield f"--vocab-size={args.padded_vocab_size}"


def plan(argv: Sequence[str]) -> tuple[dict[str, Any], PlanOptions]:
    with outside_any_job():
        given, options = _read(argv)
        command, final = _plannable(given, options)
        args = command.args
        size = run_size(command)
        args.global_batch_size = size.global_batch_size
        args.world_size = given.args.world_size
        tokens, rows = vocabulary(command)
        final.model.vocab_size = rows
        final.model.should_pad_vocab = False
        job = _job(command, final, rows)
        flops = num_floating_point_operations(
            final.model, args.global_batch_size, sequence_length=args.seq_length
        )
        cluster = _cluster(command, options)
        result: dict[str, Any] = _counts(job, rows - tokens) | {
            "vocabulary_rows": rows,
            "flops_per_step": flops,
            "flops_per_token": flops / args.global_batch_size / args.seq_length,
            "checkpoint_bytes": job.checkpoint_bytes(has_frozen_weights=not freezes_base(command)),
            "total_tokens": size.total_tokens if _has_length(command) else None,
            "world_size": args.world_size,
            "global_batch_size": args.global_batch_size,
            "usable_bytes": round(cluster.usable_bytes),
            "kernels": args.transformer_impl,
            "fp8": bool(args.fp8),
            "upstream_bytes": None,
            "memory": {},
            "time": None,
            "layout_errors": list(given.problems),
            "notices": [*given.notices, *_left_out(command)],
        }
        if not given.problems:
            result["upstream_bytes"] = _upstreams_estimate(final, job)
            result["memory"] = _memory(job, result["usable_bytes"])
            result["time"] = _time(job, search.step_seconds(job, flops, cluster), result, cluster)
        if options.search and "|" in job.sizes.pattern:
            raise UsageError("--search cuts the stages itself. Take each | out of the pattern.")
        if options.search:
            found = valid_layouts(given, job, flops, cluster)
            result["layouts"] = [
                layout | _time(job, layout["seconds_per_step"], result, cluster)
                for layout in itertools.islice(found, options.search_results)
            ]
    return result, options


def _plannable(command: Command, options: PlanOptions) -> tuple[Command, PretrainConfigContainer]:
    """The command itself, or for a search from a layout that is invalid, the same on one GPU."""
    is_well_formed = not command.problems
    configs = validate_for_cluster(command, skip_files=True).configs
    if configs and not command.problems:
        return command, configs.final
    alone, final = on_one_gpu(command) if is_well_formed else (command, None)
    if final is None:
        raise UsageError(*command.problems)
    if not options.search:
        raise UsageError(*command.problems, "this layout cannot be planned. --search finds others.")
    return alone, final


def _has_length(command: Command) -> bool:
    return all(getattr(command.args, dest) != length for dest, length in _ANY_LENGTH.items())


def _cluster(command: Command, options: PlanOptions) -> search.Cluster:
    return search.Cluster(
        options.gpu_memory_gb * GB * USABLE_SHARE,
        options.gpus_per_node,
        (command.args.peak_tflops or _H100_TFLOPS) * 1e12,
        options.node_bandwidth_gb * 1e9,
        options.network_bandwidth_gb * 1e9,
    )


def _memory(job: PlannedJob, usable_bytes: int) -> dict[str, Any]:
    """By kernels, the command's own first."""
    memory = {}
    for kernels in dict.fromkeys([job.sizes.kernels, "transformer_engine", "torch"]):
        sizes = dataclasses.replace(job.sizes, kernels=kernels)
        stages = list(dataclasses.replace(job, sizes=sizes).stages())
        peak = max(stage.total for stage in stages)
        memory[kernels] = {
            "stages": [asdict(stage) | {"total": stage.total} for stage in stages],
            "peak": peak,
            "fits": peak <= usable_bytes,
        }
    return memory


def _time(
    job: PlannedJob, seconds: float, result: dict[str, Any], cluster: search.Cluster
) -> dict[str, Any]:
    """What follows from a step that takes this long."""
    gpu_seconds = seconds * job.args.world_size
    hours_per_token = gpu_seconds / 3600 / (job.args.global_batch_size * job.args.seq_length)
    tokens = result["total_tokens"]
    return {
        "seconds_per_step": seconds,
        "gpu_hours": None if tokens is None else hours_per_token * tokens,
        "gpu_hours_per_billion_tokens": hours_per_token * 1e9,
        "peak_tflops": cluster.flops / 1e12,
        "share_of_peak": result["flops_per_step"] / gpu_seconds / cluster.flops,
    }


def _job(command: Command, final: PretrainConfigContainer, rows: int) -> PlannedJob:
    args = command.args
    sizes = Activations(
        final.model.transformer,
        batch=args.micro_batch_size,
        length=args.seq_length * command.task.passes_per_sample,
        vocabulary=rows,
        has_rotary=args.position_embedding_type in ("rope", "yarn"),
        kernels=args.transformer_impl,
        is_compiled=args.compile,
        device=args.device,
        pattern=(args.hybrid_layer_pattern or "").partition("/")[0],
    )
    more_state = sum(feature.bytes_per_trained_weight() for feature in command.active)
    return PlannedJob(args, take_inventory(command, rows), sizes, more_state)


def _counts(job: PlannedJob, padding_rows: int) -> dict[str, Any]:
    args, weights = job.args, job.inventory.all
    total, experts = sum(w.size for w in weights), sum(w.size for w in weights if w.is_expert)
    used = experts * args.moe_router_topk // (args.num_experts or 1)
    tables = 1 if job.inventory.tied else 2
    tables += 2 * args.mtp_num_layers if mtp_has_own_tables(args) else 0
    return {
        "parameters": total,
        "active_parameters": total - experts + used,
        "trained_parameters": sum(w.size for w in weights if w.is_trained),
        "padding_parameters": padding_rows * args.hidden_size * tables,
        "mtp_parameters": sum(w.size for w in job.inventory.depths),
    }


def _upstreams_estimate(final: PretrainConfigContainer, job: PlannedJob) -> int | None:
    try:
        with redirect_stdout(io.StringIO()):
            *_, megabytes = report_theoretical_memory(
                final,
                sequence_length=job.sizes.length,
                micro_batch_size=job.sizes.batch,
                data_parallel_size=job.replicas,
                world_size=job.args.world_size,
                num_microbatches=job.micro_batches,
            )
    except (AssertionError, TypeError, ValueError):  # It does not know every model.
        return None
    return round(megabytes * 2**20)


def _left_out(command: Command) -> Iterator[str]:
    unplanned = """
        fp4 fp8_dot_product_attention fp8_multi_head_attention fp8_output_proj
        cuda_graph_impl fine_grained_activation_offloading cpu_offloading_num_layers
        use_megatron_fsdp use_torch_fsdp2 overlap_moe_expert_parallel_comm
        moe_expert_capacity_factor tensor_parallel_num_weight_shards
    """
    dests = unplanned.split()
    for feature in command.active:
        if feature.has_own_activations:
            dests += [feature.switch] if feature.switch else feature.dests()
    if flags := [command.flag(dest) for dest in dests if command.changed(dest)]:
        yield f"the activations and buffers are planned without the effect of {', '.join(flags)}."
    if has_delta_net(command.args) or set(command.args.hybrid_layer_pattern or "") & set("MG"):
        yield "recurrent layers are planned with fused kernels. The torch ones keep much more."
    if command.args.optimizer not in ("adam", "sgd"):
        yield f"the state of {command.spell('optimizer')} is planned as one moment a weight."
