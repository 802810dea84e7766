"""Commands that once ran, and that megatron-core 0.21 refuses only because a rule became stricter.

Each gets the flags that now mean the same, and a note. None of this changes the model or what it
learns. A command whose meaning is in doubt stays refused.
"""

import math
from collections.abc import Callable

from megatron.core.utils import is_te_min_version

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.lengths import data_parallel_size
from megatron_ext.feature import Feature
from megatron_ext.launch.machine import Machine

# A flag that was ignored, and the reason, in the case where it is now an error.
_ONCE_IGNORED: list[tuple[str, Callable[..., object], str]] = [
    ("replication_jump", lambda args: not args.replication, "without --replication"),
    ("moe_ffn_hidden_size", lambda args: not args.num_experts, "without --num-experts"),
    (
        "save_retain_interval",
        lambda args: not (args.save and args.save_interval),
        "without --save and --save-interval",
    ),
    (
        "group_query_attention",
        lambda args: args.multi_latent_attention,
        "with --multi-latent-attention",
    ),
    (
        "moe_layer_recompute",
        lambda args: args.recompute_granularity == "full",
        "with --recompute-granularity full",
    ),
    (
        "init_model_with_meta_device",
        lambda args: (
            args.use_megatron_fsdp
            and args.data_parallel_sharding_strategy == "no_shard"
            and args.expert_data_parallel_sharding_strategy in (None, "no_shard")
        ),
        "where FSDP shards nothing",
    ),
]


class TightenedRules(Feature):
    name = "tightened rules"
    switch = "megatron_version"

    def is_on(self) -> bool:
        return True  # A script need not say which release it was written for.

    def fit(self, machine: Machine) -> None:
        command = self.command
        for dest, is_ignored, reason in _ONCE_IGNORED:
            if command.changed(dest) and is_ignored(command.args):
                command.notices.append(f"{command.spell(dest)} has no effect {reason}.")
                command.drop(dest)
        _background_saves(command, machine)
        _retain_interval(command)
        _fully_sharded(command)
        _experts_with_biases(command)
        _validation_batch(command)
        _no_positions(command)
        _activation_checkpointing(command)
        _refused_speed_ups(command, machine)


def _change(command: Command, reason: str, dest: str, value: object) -> None:
    """`reason` is worded before the change, and so shows the user's own values."""
    command.override(dest, value)
    outcome = command.spell(dest) if command.given(dest) else f"no {command.flag(dest)}"
    command.notices.append(f"{reason}, so this run has {outcome}.")


def _background_saves(command: Command, machine: Machine) -> None:
    args = command.args
    if not args.async_save:
        return
    if args.ckpt_format == "torch":
        _change(command, "--ckpt-format torch cannot save in the background", "async_save", False)
    elif not args.use_persistent_ckpt_worker and machine.has("nvidia_resiliency_ext"):
        _change(command, "--async-save now needs a worker", "use_persistent_ckpt_worker", True)


def _retain_interval(command: Command) -> None:
    """The saved steps that it kept were the multiples of both intervals."""
    retain, save = command.args.save_retain_interval, command.args.save_interval
    if retain and save and retain > 0 and retain % save:
        reason = (
            f"{command.spell('save_retain_interval')} must now be a multiple of "
            f"{command.spell('save_interval')}, and only their common multiples were ever kept"
        )
        _change(command, reason, "save_retain_interval", math.lcm(retain, save))


def _fully_sharded(command: Command) -> None:
    args = command.args
    if not args.use_megatron_fsdp:
        return
    if command.given("ckpt_format") and args.ckpt_format == "torch_dist":
        reason = "Megatron FSDP now saves and loads only its own format"
        _change(command, reason, "ckpt_format", "fsdp_dtensor")
    sent = "megatron_fsdp_grad_comm_dtype"
    is_decided = args.grad_reduce_in_bf16 or args.accumulate_allreduce_grads_in_fp32
    if args.bf16 and "16" in str(getattr(args, sent)) and not is_decided:
        reason = f"{command.spell(sent)} now conflicts with the default of reducing in fp32"
        _change(command, reason, "grad_reduce_in_bf16", True)
        command.set_default(megatron_fsdp_main_grads_dtype="fp32")


def _experts_with_biases(command: Command) -> None:
    args = command.args
    ranks = args.expert_tensor_parallel_size or args.tensor_model_parallel_size
    if args.num_experts and args.add_bias_linear and ranks > 1:
        reason = (
            f"experts with biases can no longer be split among {ranks} ranks, and whole ones are "
            "the same model in more memory"
        )
        _change(command, reason, "expert_tensor_parallel_size", 1)


def _validation_batch(command: Command) -> None:
    """It shrank with the training batch, and is now a flag of its own."""
    args = command.args
    size = args.global_batch_size
    if not (args.decrease_batch_size_if_needed and size) or args.eval_global_batch_size:
        return
    unit = (args.eval_micro_batch_size or args.micro_batch_size or 1) * data_parallel_size(args)
    if size > unit and size % unit:
        reason = "--decrease-batch-size-if-needed no longer applies to validation"
        _change(command, reason, "eval_global_batch_size", size - size % unit)


def _no_positions(command: Command) -> None:
    args = command.args
    rotates = args.position_embedding_type == "rope" or args.use_rotary_position_embeddings
    is_contradicted = args.position_embedding_type == "learned_absolute" and command.given(
        "position_embedding_type"
    )
    if args.add_position_embedding or rotates or is_contradicted:
        return
    command.drop("add_position_embedding")
    kind = args.position_embedding_type if command.given("position_embedding_type") else "none"
    reason = "--no-position-embedding now goes only with rope"
    _change(command, reason, "position_embedding_type", kind)


def _activation_checkpointing(command: Command) -> None:
    args = command.args
    if not args.checkpoint_activations:
        return
    if args.recompute_activations or args.recompute_granularity == "selective":
        return  # The command asks for two kinds, and stays refused.
    command.drop("checkpoint_activations")
    args.recompute_method = args.recompute_method or "uniform"
    args.recompute_num_layers = args.recompute_num_layers or 1
    reason = "checkpointing activations is now called recomputation"
    _change(command, reason, "recompute_granularity", "full")


def _refused_speed_ups(command: Command, machine: Machine) -> None:
    args = command.args
    if args.deterministic_mode and args.tp_comm_overlap:
        _change(command, "--deterministic-mode now rules out overlap", "tp_comm_overlap", False)
    has_te_loss = args.cross_entropy_loss_fusion and args.cross_entropy_fusion_impl == "te"
    if has_te_loss and not machine.assumed and not is_te_min_version("2.19.0"):
        reason = "Megatron no longer trusts the fused loss of Transformer Engine before 2.19"
        _change(command, reason, "cross_entropy_fusion_impl", "native")
