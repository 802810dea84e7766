"""Mistakes that can be seen in the flags alone. Each rule yields the problems that it finds."""

import functools
import math
import os
import re
from collections.abc import Callable, Iterator

from megatron.training.config import PretrainConfigContainer

from megatron_ext.arguments.command import Command
from megatron_ext.data.tokenizers.flags import missing_tokenizer_flags
from megatron_ext.errors import UsageError
from megatron_ext.launch.address import parse_dist_url
from megatron_ext.launch.ranks import disagreements

_RANGES: list[tuple[str, Callable[[float], bool], str]] = [
    (
        "at least 1",
        lambda value: value >= 1,
        """
        num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels
        seq_length max_position_embeddings micro_batch_size global_batch_size train_samples
        eval_micro_batch_size eval_global_batch_size world_size tensor_model_parallel_size
        pipeline_model_parallel_size context_parallel_size expert_model_parallel_size
        expert_tensor_parallel_size num_layers_per_virtual_pipeline_stage log_interval seed
        num_virtual_stages_per_pipeline_rank make_vocab_size_divisible_by vocab_size
        padded_vocab_size save_interval moe_router_topk moe_ffn_hidden_size recompute_num_layers
        q_lora_rank kv_lora_rank v_head_dim tensorboard_log_interval rotary_base lr_decay_iters
        lr_decay_samples num_dataset_builder_threads distributed_timeout_minutes
        num_distributed_optimizer_instances moe_router_num_groups moe_router_group_topk
        rotary_seq_len_interpolation_factor retro_cyclic_train_iters retro_encoder_layers
        retro_num_neighbors retro_num_retrieved_chunks retro_layers retro_chunk_length
        keep_last_checkpoints keep_best_checkpoints patience lora_rank ema_update_interval
        ckpt_step predict_samples predict_max_new_tokens
        """,
    ),
    (
        "0 or more",
        lambda value: value >= 0,
        """
        rank local_rank train_iters eval_iters eval_interval lr min_lr weight_decay clip_grad
        lr_warmup_iters lr_warmup_samples lr_warmup_init num_workers num_experts mtp_num_layers
        num_nextn_predict_layers mtp_loss_scale extra_vocab_size moe_aux_loss_coeff moe_z_loss_coeff
        mtp_loss_scaling_factor adam_eps exit_interval exit_duration_in_mins profile_step_start
        retro_attention_gate ema_start_step
        """,
    ),
    (
        "above 0",
        lambda value: value > 0,
        """
        layernorm_epsilon init_method_std loss_scale rope_scaling_factor rotary_scaling_factor
        train_epochs heartbeat_timeout peak_tflops lora_alpha
        """,
    ),
    ("at most 4,000,000,000", lambda value: value <= 4e9, "seed heartbeat_timeout train_epochs"),
    (
        "at least 0 and below 1",
        lambda value: 0 <= value < 1,
        """
        hidden_dropout attention_dropout adam_beta1 adam_beta2 lr_warmup_fraction
        retro_encoder_hidden_dropout retro_encoder_attention_dropout lora_dropout
        """,
    ),
    ("above 0 and below 1", lambda value: 0 < value < 1, "ema_decay"),
    ("above 0 and at most 1", lambda value: 0 < value <= 1, "rotary_percent"),
]

EXCLUSIVE = [
    ("fp16", "bf16"),
    ("swiglu", "squared_relu", "quick_geglu"),
    ("train_iters", "train_samples", "train_epochs"),
    ("lr_warmup_fraction", "lr_warmup_iters", "lr_warmup_samples"),
    ("mock_data", "data_path", "data_args_path", "train_data_path", "per_split_data_args_path"),
    ("global_batch_size", "step_batch_size_schedule"),
    ("rampup_batch_size", "step_batch_size_schedule"),
    ("num_layers", "encoder_num_layers"),
    ("seq_length", "encoder_seq_length"),
    ("multi_latent_attention", "group_query_attention"),
    ("qk_layernorm", "qk_l2_norm"),
    ("use_megatron_fsdp", "use_torch_fsdp2"),
    ("override_opt_param_scheduler", "use_checkpoint_opt_param_scheduler"),
]

# One of each group is needed. The first is the one to suggest.
_REQUIRED = [
    ("num_layers", "encoder_num_layers", "hybrid_layer_pattern", "hybrid_override_pattern"),
    ("hidden_size",),
    ("num_attention_heads",),
    ("seq_length", "encoder_seq_length"),
    ("max_position_embeddings",),
    ("micro_batch_size",),
]
_REQUIRED_TO_TRAIN = [
    ("train_iters", "train_samples", "train_epochs", "train_full_dataset", "skip_train"),
    ("lr", "skip_train"),
    ("tokenizer_type",),
]
DATA_SOURCES = (
    "data_path",
    "mock_data",
    "data_args_path",
    "train_data_path",
    "valid_data_path",
    "test_data_path",
    "per_split_data_args_path",
)


def out_of_range(command: Command) -> Iterator[str]:
    """Also resets each such value, so that the other rules can do arithmetic."""
    for description, allowed, dests in _RANGES:
        for dest in dests.split():
            value = getattr(command.args, dest, None)
            values = value if isinstance(value, list) else [] if value is None else [value]
            if not all(math.isfinite(each) and allowed(each) for each in values):
                yield f"{command.spell(dest)} must be {description}."
                setattr(command.args, dest, 1 if dest == "world_size" else command.default(dest))
    if command.args.window_size is not None and len(command.args.window_size) != 2:
        yield f"{command.spell('window_size')} must be LEFT,RIGHT, as in 4095,0."
        command.args.window_size = None
    yield from malformed_split(command)


def malformed_split(command: Command) -> Iterator[str]:
    if (split := command.args.split) is not None:
        parts = [part for part in re.split(r"[\s,/]+", split) if part]
        numbers = all(re.fullmatch(r"\d+\.?\d*|\.\d+", part) for part in parts)
        if not (numbers and len(parts) <= 3 and any(map(float, parts))):
            yield (
                f"{command.spell('split')} must be up to three shares that are 0 or more, for "
                "training, validation and test, as in 98,2,0."
            )
            command.args.split = "1"


def not_positive(command: Command, *dests: str) -> Iterator[str]:
    for dest in dests:
        value = getattr(command.args, dest)
        if value is not None and not 0 < value < math.inf:
            yield f"{command.spell(dest)} must be above 0."


def conflicts(command: Command) -> Iterator[str]:
    args = command.args
    for group in EXCLUSIVE:
        active = [dest for dest in group if getattr(args, dest, None) and command.given(dest)]
        if len(active) > 1:
            yield f"{' and '.join(map(command.spell, active))} conflict. Keep one."
    if args.checkpoint_activations:
        yield (
            "--checkpoint-activations is gone. Use --recompute-granularity full "
            "--recompute-method uniform --recompute-num-layers 1."
        )
    if args.lr is not None and args.min_lr is not None and args.min_lr > args.lr:
        yield f"{command.spell('min_lr')} is above {command.spell('lr')}."


def _is_present(command: Command, dest: str) -> bool:
    return command.given(dest) or dest in command.unanswered or bool(getattr(command.args, dest))


def _missing(command: Command, groups: list[tuple[str, ...]]) -> Iterator[str]:
    present = functools.partial(_is_present, command)
    if command.args.heterogeneous_layers_config_path:
        return  # That file can hold the sizes.
    if flags := [command.flag(group[0]) for group in groups if not any(map(present, group))]:
        yield f"missing {', '.join(flags)}."


def missing_sizes(command: Command) -> Iterator[str]:
    return _missing(command, _REQUIRED)


def missing_for_training(command: Command, needs_data: bool) -> Iterator[str]:
    yield from _missing(command, _REQUIRED_TO_TRAIN)
    yield from missing_tokenizer_flags(command.args)
    if needs_data and not any(_is_present(command, dest) for dest in DATA_SOURCES):
        yield "no data: give --data-path PREFIX (from megatron-ext preprocess), or --mock-data."


def indivisible(command: Command) -> Iterator[str]:
    args = command.args

    def check(dest: str, *divisors: str, factor: int = 1, hint: str = "") -> Iterator[str]:
        value, sizes = getattr(args, dest), {d: getattr(args, d) for d in divisors}
        if not value or not all(sizes.values()):
            return
        divisor = factor * math.prod(sizes.values())
        if value % divisor:
            parts = [command.spell(name) for name, size in sizes.items() if size > 1]
            parts += [hint or str(factor)] * (factor > 1)
            below = value // divisor * divisor
            nearest = f"{below} or {below + divisor}" if below else str(divisor)
            yield f"{command.spell(dest)} is not a multiple of {' x '.join(parts)}. Try {nearest}."

    tp, pp, cp = (
        "tensor_model_parallel_size",
        "pipeline_model_parallel_size",
        "context_parallel_size",
    )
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
    replicas, spare = divmod(args.world_size, math.prod(getattr(args, d) for d in (tp, pp, cp)))
    if not spare and not args.decrease_batch_size_if_needed:
        hint = f"{replicas} data-parallel ranks"
        yield from check("global_batch_size", "micro_batch_size", factor=replicas, hint=hint)
    if not spare and args.num_experts:
        expert_tp = "expert_tensor_parallel_size" if args.expert_tensor_parallel_size else tp
        yield from check("world_size", expert_tp, "expert_model_parallel_size", pp)
        yield from check("moe_ffn_hidden_size", expert_tp)


def impossible_schedule(command: Command, config: PretrainConfigContainer) -> Iterator[str]:
    schedule = config.scheduler
    if command.args.skip_train or not schedule.lr_decay_steps:
        return

    def given(*dests: str) -> str:
        return next(map(command.spell, filter(command.given, dests)), "the default")

    if schedule.lr_warmup_steps >= schedule.lr_decay_steps:
        warm_up = given("lr_warmup_iters", "lr_warmup_samples", "lr_warmup_fraction")
        decay = given("lr_decay_iters", "lr_decay_samples", "train_iters", "train_samples")
        yield f"the warm-up ({warm_up}) must be shorter than the schedule ({decay})."
    if schedule.lr_decay_style == "WSD" and schedule.wsd_decay_steps is None:
        yield "--lr-decay-style WSD needs --lr-wsd-decay-iters or --lr-wsd-decay-samples."


def misplaced_rank(command: Command) -> Iterator[str]:
    args = command.args
    typed = {dest: getattr(args, dest) for dest in ("rank", "world_size") if command.given(dest)}
    yield from disagreements(typed, os.environ)
    if args.rank is not None and args.rank >= args.world_size:
        yield (
            f"{command.spell('rank')} must be below {command.spell('world_size')}. "
            "Both count processes, not nodes."
        )
    try:
        parse_dist_url(args.dist_url)
    except UsageError as error:
        yield from error.problems
