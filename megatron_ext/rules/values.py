"""Mistakes that can be seen in the flags alone. Each rule yields the problems that it finds."""

import functools
import os
import re
from collections.abc import Iterator

from megatron.training.config import PretrainConfigContainer

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.exclusive import EXCLUSIVE
from megatron_ext.arguments.options import Range
from megatron_ext.data import blends
from megatron_ext.data.tokenizers.flags import missing_tokenizer_flags
from megatron_ext.errors import Omission, Problem, UsageError, collecting
from megatron_ext.feature import Task
from megatron_ext.launch.address import parse_dist_url
from megatron_ext.launch.ranks import disagreements
from megatron_ext.rules.no_effect import is_idle

# Those of upstream's flags. Our own options have theirs on their fields.
_RANGES = {
    Range(at_least=1): """
        num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels
        seq_length max_position_embeddings micro_batch_size global_batch_size train_samples
        eval_micro_batch_size eval_global_batch_size tensor_model_parallel_size
        pipeline_model_parallel_size context_parallel_size expert_model_parallel_size
        expert_tensor_parallel_size num_layers_per_virtual_pipeline_stage log_interval seed
        num_virtual_stages_per_pipeline_rank make_vocab_size_divisible_by vocab_size
        padded_vocab_size save_interval moe_router_topk moe_ffn_hidden_size recompute_num_layers
        q_lora_rank kv_lora_rank v_head_dim tensorboard_log_interval rotary_base lr_decay_iters
        lr_decay_samples num_dataset_builder_threads distributed_timeout_minutes
        num_distributed_optimizer_instances moe_router_num_groups moe_router_group_topk
        rotary_seq_len_interpolation_factor ckpt_step
    """,
    Range(at_least=0): """
        local_rank train_iters eval_iters eval_interval lr min_lr weight_decay clip_grad
        lr_warmup_iters lr_warmup_samples lr_warmup_init num_workers num_experts mtp_num_layers
        moe_aux_loss_coeff moe_z_loss_coeff mtp_loss_scaling_factor adam_eps exit_interval
        exit_duration_in_mins profile_step_start
    """,
    Range(above=0): """
        layernorm_epsilon init_method_std loss_scale rope_scaling_factor rotary_scaling_factor
    """,
    Range(at_most=4 * 10**9): "seed",
    Range(at_least=0, below=1): """
        hidden_dropout attention_dropout adam_beta1 adam_beta2 lr_warmup_fraction
    """,
    Range(above=0, at_most=1): "rotary_percent",
}
_ZERO_IS_OFF = """
    save_interval loss_scale moe_router_num_groups moe_router_group_topk
"""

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


def check_ranges(command: Command) -> None:
    """Also resets each wrong value, so that the other rules can do arithmetic."""
    for dest in _ZERO_IS_OFF.split():
        if getattr(command.args, dest) == 0:
            command.drop(dest)
    if command.args.clip_grad < 0:  # To upstream, that is no clipping.
        command.args.clip_grad = 0.0
    for allowed, dests in _RANGES.items():
        for dest in dests.split():
            if _is_idle_placeholder(command, dest, allowed):
                command.notices.append(f"{command.spell(dest)} has no effect on this model.")
                command.drop(dest)
            command.check_range(dest, allowed)
    command.check_own_ranges()
    command.args.world_size = command.args.world_size or 1
    if command.args.window_size is not None and len(command.args.window_size) != 2:
        command.problems.append(f"{command.spell('window_size')} must be LEFT,RIGHT, as in 4095,0.")
        command.args.window_size = None
    command.problems += malformed_split(command)


def _is_idle_placeholder(command: Command, dest: str, allowed: Range) -> bool:
    """Templates fill the flags of a feature that is off with 0 or -1."""
    value = getattr(command.args, dest, None)
    return value in (0, -1) and value not in allowed and is_idle(command.args, dest)


def malformed_split(command: Command) -> Iterator[str]:
    """Upstream takes the runs of digits, whatever is between them, and so misreads -5 and 1e-2."""
    if (split := command.args.split) is not None:
        parts = re.findall(r"[.0-9]+", split)
        is_misread = re.search(r"[a-zA-Z]|(?<![0-9])-[.0-9]", split)
        numbers = all(re.fullmatch(r"\d+\.?\d*|\.\d+", part) for part in parts)
        if is_misread or not (numbers and len(parts) <= 3 and any(map(float, parts))):
            yield (
                f"{command.spell('split')} must be up to three shares that are 0 or more, for "
                "training, validation and test, as in 98,2,0."
            )
            command.args.split = "1"


def malformed_blends(command: Command) -> Iterator[str]:
    """This needs no file, and so is also found where none is opened."""
    found: list[str] = []
    for dest in ("data_path", "train_data_path", "valid_data_path", "test_data_path"):
        words = getattr(command.args, dest)
        if words and command.reads_data and command.task.reads_corpora:
            with collecting(found):
                blends.tidy(blends.from_words(words), [])
    yield from found


def conflicts(command: Command) -> Iterator[str]:
    args = command.args
    for group in EXCLUSIVE:
        active = [dest for dest in group if getattr(args, dest, None) and command.given(dest)]
        if len(active) > 1:
            yield Problem(
                f"{' and '.join(map(command.spell, active))} conflict. Keep one.", *active
            )
    if args.checkpoint_activations:
        yield Problem(
            "--checkpoint-activations is gone. Use --recompute-granularity full "
            "--recompute-method uniform --recompute-num-layers 1.",
            "checkpoint_activations",
        )
    if args.lr is not None and args.min_lr is not None and args.min_lr > args.lr:
        yield Problem(f"{command.spell('min_lr')} is above {command.spell('lr')}.", "min_lr", "lr")


def rival_tasks(command: Command) -> Iterator[str]:
    tasks = [each for each in command.active if isinstance(each, Task)]
    if len(tasks) > 1:
        yield f"{tasks[0].name} and {tasks[1].name} are two tasks, and a run has one."
    elif command.args.megatron_ext_task and not command.task.is_chosen():
        yield f"{command.spell('megatron_ext_task')} conflicts with the flags of {tasks[0].name}."


def _is_present(command: Command, dest: str) -> bool:
    return command.given(dest) or dest in command.unanswered or bool(getattr(command.args, dest))


def _missing(command: Command, groups: list[tuple[str, ...]]) -> Iterator[str]:
    present = functools.partial(_is_present, command)
    if command.args.heterogeneous_layers_config_path:
        return  # That file can hold the sizes.
    if flags := [command.flag(group[0]) for group in groups if not any(map(present, group))]:
        yield Omission(f"missing {', '.join(flags)}.")


def missing_sizes(command: Command) -> Iterator[str]:
    return _missing(command, _REQUIRED)


def missing_for_training(command: Command) -> Iterator[str]:
    yield from _missing(command, _REQUIRED_TO_TRAIN)
    yield from missing_tokenizer_flags(command.args)
    yield from malformed_blends(command)
    needs_data = command.reads_data and command.task.needs_data_path()
    if needs_data and not any(_is_present(command, dest) for dest in DATA_SOURCES):
        yield "no data: give --data-path PREFIX (from megatron-ext preprocess), or --mock-data."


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
