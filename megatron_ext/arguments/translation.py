"""Flags whose meaning is expressed through other flags."""

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.machine import Machine


def translate(command: Command, machine: Machine) -> None:
    _lightop(command, machine)
    _document_masks(command)
    _multi_token_prediction(command)
    _overlapped_linears(command)
    _attention_kernels(command)
    _profilers(command)
    if command.args.use_rotary_position_embeddings:
        # Upstream does this too, but only after it has checked MTP against the positions.
        command.args.position_embedding_type = "rope"


def _lightop(command: Command, machine: Machine) -> None:
    args = command.args
    if args.normalization != "LightopRMSNorm":
        return
    if args.transformer_impl == "local":
        command.notices.append("--transformer-impl local runs LightopRMSNorm as its own RMSNorm.")
    elif not machine.has("lightop"):
        command.notices.append("lightop is not installed, so LightopRMSNorm runs as RMSNorm.")


def _document_masks(command: Command) -> None:
    args = command.args
    if not args.reset_attention_mask:
        return
    if args.transformer_impl == "transformer_engine":
        if not args.dataloader_inter_document_masking:
            args.dataloader_inter_document_masking = True
            command.notices.append(
                "Transformer Engine ignores the mask of --reset-attention-mask, so "
                "--dataloader-inter-document-masking is switched on to keep documents apart."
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
            stored = command.settings[upstreams].source == "checkpoint"
            if getattr(args, ours) != getattr(args, upstreams) and not stored:
                command.problems.append(
                    f"{command.spell(ours)} and {command.spell(upstreams)} are two spellings of "
                    "one setting, and disagree. Keep one."
                )
    if command.given("num_nextn_predict_layers"):
        args.mtp_num_layers = args.num_nextn_predict_layers
    args.mtp_num_layers = args.mtp_num_layers or None
    if command.given("mtp_loss_scale"):
        args.mtp_loss_scaling_factor = args.mtp_loss_scale
    elif args.num_nextn_predict_layers:
        command.adapt(mtp_loss_scaling_factor=args.mtp_loss_scale)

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
            f"--transformer-impl torch runs --cp-comm-type {rings[0]} as all_gather, with the same result."
        )
        args.cp_comm_type = ["all_gather" if kind in rings else kind for kind in args.cp_comm_type]


def _profilers(command: Command) -> None:
    args = command.args
    if not args.profile:
        return
    if args.use_hip_profiler and args.use_pytorch_profiler:
        command.notices.append("--use-pytorch-profiler wins over --use-hip-profiler.")
        args.use_hip_profiler = False
    if args.use_hip_profiler:
        if args.profile_dir:
            command.notices.append(
                "--profile-dir is unused: hipprof -d chooses roctracer's folder."
            )
            args.profile_dir = None
        return
    # Otherwise upstream calls CUDA's profiler, or writes beside the TensorBoard folder.
    upstream_can = args.tensorboard_dir if args.use_pytorch_profiler else args.device == "cuda"
    if not upstream_can and not args.profile_dir:
        args.profile_dir = "profile"
        command.notices.append(
            "--profile writes Chrome traces to ./profile. --profile-dir moves them."
        )
