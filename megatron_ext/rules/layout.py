"""Sizes and layouts that do not fit each other, which upstream finds late, or one at a time."""

import math
from collections.abc import Iterator

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.lengths import batch_unit, data_parallel_size
from megatron_ext.errors import Problem

# A flag, and the one that it cannot work without.
_NEEDS = [
    ("expert_model_parallel_size", "num_experts"),
    ("tp_comm_overlap", "sequence_parallel"),
    ("overlap_param_gather", "overlap_grad_reduce"),
]
# A flag, and the one whose value it may not exceed.
_AT_MOST = [
    ("moe_router_topk", "num_experts"),
    ("decoder_first_pipeline_num_layers", "num_layers"),
    ("decoder_last_pipeline_num_layers", "num_layers"),
]
LAYER_PATTERNS = ("moe_layer_freq", "no_rope_freq", "window_attn_skip_freq")
# The flags that say how layers are spread over a pipeline's stages.
PIPELINE_SHAPES = """
    num_layers_per_virtual_pipeline_stage num_virtual_stages_per_pipeline_rank
    pipeline_model_parallel_layout decoder_first_pipeline_num_layers
    decoder_last_pipeline_num_layers account_for_embedding_in_pipeline_split
    account_for_loss_in_pipeline_split microbatch_group_size_per_vp_stage
    overlap_p2p_comm_warmup_flush
"""


def inconsistent(command: Command) -> Iterator[str]:
    args = command.args
    for dest, needed in _NEEDS:
        if command.changed(dest) and not getattr(args, needed):
            yield Problem(f"{command.spell(dest)} needs {command.flag(needed)}.", dest, needed)
    has_table = args.position_embedding_type == "learned_absolute"
    limits = [("seq_length", "max_position_embeddings")] if has_table else []
    for dest, limit in limits + _AT_MOST:
        if 0 < (getattr(args, limit) or 0) < (getattr(args, dest) or 0):
            yield Problem(f"{command.spell(dest)} is above {command.spell(limit)}.", dest, limit)
    for dest in filter(command.changed, LAYER_PATTERNS):
        pattern, layers = getattr(args, dest), args.num_layers
        has_other_length = isinstance(pattern, list) and layers and len(pattern) != layers
        if has_other_length or pattern == 0:
            text = f"{command.spell(dest)} must be 1 or more, or a list for all {layers} layers."
            yield Problem(text, dest)
    if args.recompute_granularity == "full" and not (
        args.recompute_method and args.recompute_num_layers
    ):
        text = "--recompute-granularity full needs --recompute-method and --recompute-num-layers."
        yield Problem(text, "recompute_granularity", "recompute_method", "recompute_num_layers")
    if args.weight_decay_incr_style == "constant":
        for dest in filter(command.changed, ("start_weight_decay", "end_weight_decay")):
            if getattr(args, dest) != args.weight_decay:
                text = f"{command.spell(dest)} needs --weight-decay-incr-style linear or cosine."
                yield Problem(text, dest)
    yield from _unsplittable_steps(command)


def _unsplittable_steps(command: Command) -> Iterator[str]:
    """Upstream would stop in mid-run, on reaching such a size."""
    if command.changed("step_batch_size_schedule"):
        steps = command.args.step_batch_size_schedule.replace(",", " ").split()
        sizes, unit = [step.partition(":")[2] for step in steps], batch_unit(command.args)
        is_uneven = any(size.isdecimal() and int(size) % unit for size in sizes)
        if is_uneven and not command.args.decrease_batch_size_if_needed:
            flag = command.spell("step_batch_size_schedule")
            yield f"{flag}: each size must be a multiple of {unit}."


def indivisible(command: Command) -> Iterator[str]:
    args = command.args

    def check(dest: str, *divisors: str, factor: int = 1, hint: str = "") -> Iterator[str]:
        value, sizes = getattr(args, dest), {d: getattr(args, d) for d in divisors}
        if not value or not all(sizes.values()):
            return
        divisor = factor * math.prod(sizes.values())
        if value % divisor:
            parts = [command.spell(name) for name, size in sizes.items() if size > 1]
            if factor > 1:
                parts.append(hint or str(factor))
            below = value // divisor * divisor
            nearest = f"{below} or {below + divisor}" if below else str(divisor)
            text = f"{command.spell(dest)} is not a multiple of {' x '.join(parts)}. Try {nearest}"
            yield Problem(f"{text}, or another divisor.", dest, *(d for d in sizes if sizes[d] > 1))

    tp = "tensor_model_parallel_size"
    pp = "pipeline_model_parallel_size"
    cp = "context_parallel_size"
    if args.kv_channels is None:
        yield from check("hidden_size", "num_attention_heads")
    yield from check("num_attention_heads", tp)
    yield from check("ffn_hidden_size", tp)
    yield from check("padded_vocab_size", tp)
    if args.group_query_attention:
        yield from check("num_attention_heads", "num_query_groups")
    yield from check("num_experts", "expert_model_parallel_size")
    sequence_splitters = [cp, tp] if args.sequence_parallel else [cp]
    yield from check("seq_length", *sequence_splitters)
    if args.context_parallel_size > 1 and (args.seq_length or 0) % args.context_parallel_size == 0:
        yield from check("seq_length", cp, factor=2)
    uneven_stages = (
        args.pipeline_model_parallel_layout
        or args.decoder_first_pipeline_num_layers is not None
        or args.decoder_last_pipeline_num_layers is not None
        or args.account_for_embedding_in_pipeline_split
        or args.account_for_loss_in_pipeline_split
        or args.hybrid_layer_pattern
    )
    if not uneven_stages:
        virtual = ["num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank"]
        yield from check("num_layers", pp, *(dest for dest in virtual if getattr(args, dest)))

    yield from check("world_size", tp, pp, cp)
    if args.world_size % math.prod(getattr(args, dest) for dest in (tp, pp, cp)):
        return
    if not args.decrease_batch_size_if_needed:
        replicas = data_parallel_size(args)
        hint = f"{replicas} data-parallel ranks"
        yield from check("global_batch_size", "micro_batch_size", factor=replicas, hint=hint)
    if args.num_experts:
        expert_tp = "expert_tensor_parallel_size" if args.expert_tensor_parallel_size else tp
        yield from check("world_size", expert_tp, "expert_model_parallel_size", pp)
        yield from check("moe_ffn_hidden_size", expert_tp)
