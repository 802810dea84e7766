"""Flags that do not fit each other, which upstream finds late, or only one at a time."""

from collections.abc import Iterator

from megatron_ext.arguments.command import Command

# A flag, and the one that it cannot work without.
_NEEDS = [
    ("expert_model_parallel_size", "num_experts"),
    ("tp_comm_overlap", "sequence_parallel"),
    ("overlap_param_gather", "overlap_grad_reduce"),
]
# A flag, and the one whose value it may not exceed.
_AT_MOST = [
    ("seq_length", "max_position_embeddings"),
    ("moe_router_topk", "num_experts"),
    ("decoder_first_pipeline_num_layers", "num_layers"),
    ("decoder_last_pipeline_num_layers", "num_layers"),
]
_LAYER_PATTERNS = ("moe_layer_freq", "no_rope_freq", "window_attn_skip_freq")


def misfits(command: Command) -> Iterator[str]:
    args = command.args
    for dest, needed in _NEEDS:
        if command.changed(dest) and not getattr(args, needed):
            yield f"{command.spell(dest)} needs {command.flag(needed)}."
    for dest, limit in _AT_MOST:
        if 0 < (getattr(args, limit) or 0) < (getattr(args, dest) or 0):
            yield f"{command.spell(dest)} is above {command.spell(limit)}."
    for dest in filter(command.changed, _LAYER_PATTERNS):
        pattern, layers = getattr(args, dest), args.num_layers
        if len(pattern) != layers if isinstance(pattern, list) and layers else pattern == 0:
            yield f"{command.spell(dest)} must be 1 or more, or a list for all {layers} layers."
    if args.recompute_granularity == "full" and not (
        args.recompute_method and args.recompute_num_layers
    ):
        yield "--recompute-granularity full needs --recompute-method and --recompute-num-layers."
    if args.weight_decay_incr_style == "constant":
        for dest in filter(command.changed, ("start_weight_decay", "end_weight_decay")):
            if getattr(args, dest) != args.weight_decay:
                yield f"{command.spell(dest)} needs --weight-decay-incr-style linear or cosine."
    yield from _unsplittable_steps(command)


def batch_unit(command: Command) -> int:
    """The samples in one micro-batch on each data-parallel rank."""
    args = command.args
    splitters = args.tensor_model_parallel_size * args.pipeline_model_parallel_size
    replicas = args.world_size // splitters // args.context_parallel_size
    return (args.micro_batch_size or 1) * max(1, replicas)


def _unsplittable_steps(command: Command) -> Iterator[str]:
    """Upstream would stop in mid-run, on reaching such a size."""
    if command.changed("step_batch_size_schedule"):
        steps = command.args.step_batch_size_schedule.replace(",", " ").split()
        sizes, unit = [step.partition(":")[2] for step in steps], batch_unit(command)
        is_uneven = any(size.isdecimal() and int(size) % unit for size in sizes)
        if is_uneven and not command.args.decrease_batch_size_if_needed:
            flag = command.spell("step_batch_size_schedule")
            yield f"{flag}: each size must be a multiple of {unit}."
