"""Flags whose meaning is expressed through other flags."""

import os

from megatron_ext.arguments.command import Command
from megatron_ext.launch.machine import Machine


def translate(command: Command, machine: Machine) -> None:
    _lightop(command, machine)
    _query_groups(command)
    _document_masks(command)
    _multi_token_prediction(command)
    _overlapped_linears(command)
    _attention_kernels(command)
    _fully_sharded(command)
    if command.args.deterministic_mode:
        # Upstream's defaults for these are kernels that it then refuses as not deterministic.
        command.set_default(gdn_kernel_backend="torch", moe_router_aux_loss_fusion=False)
    if command.args.chat_template:  # An export looks for it, from any folder.
        command.args.chat_template = os.path.abspath(command.args.chat_template)
    if not command.args.save:
        # On a bad result, upstream's reruns end by saving a checkpoint.
        command.set_default(rerun_mode="disabled")
    if command.args.skip_train and not command.args.train_samples:
        command.set_default(train_iters=0)
    if command.args.use_rotary_position_embeddings:
        # Upstream does this too, but only after it has checked MTP against the positions.
        command.args.position_embedding_type = "rope"


def _fully_sharded(command: Command) -> None:
    """Upstream would refuse its own defaults."""
    args = command.args
    if args.use_megatron_fsdp:
        command.set_default(ckpt_format="fsdp_dtensor")
        if args.accumulate_allreduce_grads_in_fp32 or (args.bf16 and not args.grad_reduce_in_bf16):
            command.set_default(megatron_fsdp_main_grads_dtype="fp32")


def _lightop(command: Command, machine: Machine) -> None:
    args = command.args
    if args.normalization != "LightopRMSNorm":
        return
    if args.transformer_impl == "local":
        command.notices.append("--transformer-impl local runs LightopRMSNorm as its own RMSNorm.")
    elif not machine.has("lightop"):
        command.notices.append("lightop is not installed, so LightopRMSNorm runs as RMSNorm.")


def _query_groups(command: Command) -> None:
    args = command.args
    groups = command.settings.get("num_query_groups")
    if args.group_query_attention and groups is None:
        command.problems.append(
            "--group-query-attention needs --num-query-groups. Give 1 for multi-query attention."
        )
    is_idle = groups and groups.is_written and not args.group_query_attention
    if is_idle and args.num_query_groups != args.num_attention_heads:
        if args.multi_latent_attention or command.user_wrote("group_query_attention"):
            command.notices.append(f"{groups} has no effect without --group-query-attention.")
        else:
            args.group_query_attention = True
            command.notices.append(
                f"{groups} switches on --group-query-attention. Megatron itself would ignore it."
            )


def _document_masks(command: Command) -> None:
    args = command.args
    if not args.reset_attention_mask:
        return
    if args.transformer_impl == "transformer_engine":
        if not args.dataloader_inter_document_masking:
            args.dataloader_inter_document_masking = True
            command.notices.append(
                "Transformer Engine ignores the mask of --reset-attention-mask, so "
                "--dataloader-inter-document-masking is switched on to keep documents apart. "
                "It takes their borders from the corpus's index, not from EOD tokens."
            )
    elif args.transformer_impl == "local":
        # The fused softmax assumes a plain causal mask.
        args.masked_softmax_fusion = False
        if not args.create_attention_mask_in_dataloader:
            command.problems.append(
                "--reset-attention-mask needs the mask that "
                "--no-create-attention-mask-in-dataloader turns off. Leave one of them out."
            )


def _multi_token_prediction(command: Command) -> None:
    args = command.args
    spellings = {
        "num_nextn_predict_layers": "mtp_num_layers",
        "mtp_loss_scale": "mtp_loss_scaling_factor",
    }
    for ours, upstreams in spellings.items():
        if command.given(ours) and command.given(upstreams):
            stored = not (
                command.settings[upstreams].is_written and command.settings[ours].is_written
            )
            if getattr(args, ours) != getattr(args, upstreams) and not stored:
                command.problems.append(
                    f"{command.spell(ours)} and {command.spell(upstreams)} are two spellings of "
                    "one setting, and disagree. Keep one."
                )
    typed_count = command.given("mtp_num_layers") and command.settings["mtp_num_layers"].is_written
    if command.given("num_nextn_predict_layers") and not typed_count:
        args.mtp_num_layers = args.num_nextn_predict_layers
    args.mtp_num_layers = args.mtp_num_layers or None
    if command.given("mtp_loss_scale"):
        args.mtp_loss_scaling_factor = args.mtp_loss_scale
    elif args.num_nextn_predict_layers:
        command.set_default(mtp_loss_scaling_factor=args.mtp_loss_scale)

    if args.recompute_granularity == "full" and args.recompute_method == "uniform":
        for dest in filter(command.changed, ("recompute_mtp_norm", "recompute_mtp_layer")):
            command.notices.append(f"{command.flag(dest)} is part of full recomputation already.")
            command.drop(dest)


def _overlapped_linears(command: Command) -> None:
    args = command.args
    splits_sequence = args.sequence_parallel and args.tensor_model_parallel_size > 1
    if args.parallel_linear_impl != "megatron" and not splits_sequence:
        command.notices.append(
            f"{command.spell('parallel_linear_impl')} has nothing to overlap without "
            "--sequence-parallel and a --tensor-model-parallel-size above 1."
        )
        args.parallel_linear_impl = "megatron"


def _attention_kernels(command: Command) -> None:
    args = command.args
    if args.transformer_impl != "torch":
        return
    if command.changed("attention_backend"):
        command.notices.append(
            f"{command.spell('attention_backend')} chooses among Transformer Engine's kernels. "
            "--transformer-impl torch uses its own fused attention."
        )
        command.drop("attention_backend")
    rings = [kind for kind in args.cp_comm_type if "p2p" in kind]
    if rings and command.given("cp_comm_type") and args.context_parallel_size > 1:
        command.notices.append(
            f"--transformer-impl torch runs --cp-comm-type {rings[0]} as all_gather."
        )
        args.cp_comm_type = ["all_gather" if kind in rings else kind for kind in args.cp_comm_type]
