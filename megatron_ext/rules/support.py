"""Features that the chosen layers lack. They are refused by name, never run wrongly."""

from argparse import Namespace
from collections.abc import Iterator

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.run_options import mtp_has_own_tables
from megatron_ext.errors import Problem

# Models that only Transformer Engine's layers can build.
NOT_IN_TORCH_LAYERS = """
    experimental_attention_variant enable_mhc_connections wide_residual_num_streams qk_clip
    heterogeneous_layers_config_path heterogeneous_layers_config_encoded_json moe_latent_size
    moe_shortcut_connection sequence_packing_scheduler dynamic_context_parallel use_varlen_dataset
    use_kitchen_attention attention_cp_layout spec
"""
FUSED_WITH_TE_NORMS = """
    use_transformer_engine_op_fuser use_te_activation_func fused_residual_rmsnorm
    mla_down_proj_fusion use_grouped_gemm_for_dense_mlp
"""
_NOT_IN_LOCAL_LAYERS = """
    multi_latent_attention context_parallel_size dataloader_inter_document_masking
    recompute_mtp_norm recompute_mtp_layer
"""
# These read the logits, or put off their gradient, inside the output layer.
NEED_LOGITS = (
    "logits_save_directory",
    "logits_load_directory",
    "defer_embedding_wgrad_compute",
    "mtp_kl_loss_weight",
    "tensor_metrics",
)
_CUDA_GRAPHS = """
    cuda_graph_impl cuda_graph_modules cuda_graph_scope_deprecated enable_cuda_graph
    external_cuda_graph
"""
# Jobs that need another entry point than a GPT's.
_NOT_A_GPT_RUN = """
    perform_rl_step vision_pretraining inprocess_restart lazy_mpu_init
"""


def unsupported(command: Command) -> Iterator[str]:
    args = command.args

    for dest in _changed(command, _NOT_A_GPT_RUN):
        reason = "is not supported by this GPT launcher. It needs Megatron-LM's own script."
        yield Problem(f"{command.spell(dest)} {reason}", dest)
    if args.position_embedding_type in ("relative", "mrope"):
        yield f"{command.spell('position_embedding_type')} is not for text GPTs. Use rope."

    for flag in map(command.spell, _changed(command, "apply_residual_connection_post_layernorm")):
        yield f"{flag} is ignored by megatron-core 0.21, which would train another model."
    is_filled = (
        args.use_megatron_fsdp or args.use_torch_fsdp2 or args.load or args.pretrained_checkpoint
    )
    if args.init_model_with_meta_device and not is_filled:
        yield "--init-model-with-meta-device leaves the weights unset without FSDP or --load."
    if args.moe_use_upcycling and not command.has_callers_step:
        yield "--moe-use-upcycling works in megatron-core 0.21 only with a script's model provider."
    yield from _odd_rotary_size(command)
    yield from _unsupported_combinations(command)
    yield from _documents_across_ranks(command)
    yield from _uncapturable(command)

    if args.attention_backend.name == "local" and not args.spec:
        yield "--attention-backend local works only with --spec. Use --transformer-impl local."
    if args.transformer_impl == "torch":
        yield from _not_in_torch_layers(command)
    elif args.transformer_impl == "transformer_engine":
        yield from _not_beside_our_layers(command)
    elif args.transformer_impl == "local":
        yield from not_in_local_layers(command)


def has_delta_net(args: Namespace) -> bool:
    return args.experimental_attention_variant in ("gdn", "gated_delta_net")


def _changed(command: Command, dests: str) -> list[str]:
    return list(filter(command.changed, dests.split()))


def _not_in_torch_layers(command: Command) -> Iterator[str]:
    lacking = {dest: command.spell(dest) for dest in _changed(command, NOT_IN_TORCH_LAYERS)}
    if has_delta_net(command.args):
        lacking.pop("experimental_attention_variant", None)
    if command.args.window_size and command.args.window_size[-1] > 0:
        lacking["window_size"] = f"{command.spell('window_size')}, which looks ahead,"
    for dest, flag in lacking.items():
        way_out = "Leave it out, or use transformer_engine on a GPU."
        yield Problem(f"{flag} is not supported by --transformer-impl torch. {way_out}", dest)


def _not_beside_our_layers(command: Command) -> Iterator[str]:
    """Some of our flags rebuild Transformer Engine's layers from its parts."""
    ours = _changed(command, "parallel_linear_impl recompute_mtp_norm recompute_mtp_layer")
    if mtp_has_own_tables(command.args):
        ours.append("num_nextn_predict_layers")
    if command.args.normalization == "LightopRMSNorm":
        ours.append("normalization")
    if not ours:
        return
    for dest in _changed(command, NOT_IN_TORCH_LAYERS + FUSED_WITH_TE_NORMS):
        reason = f"needs upstream's own layers, which {command.spell(ours[0])} changes"
        yield Problem(f"{command.spell(dest)} {reason}. Keep one.", dest)


def not_in_local_layers(command: Command) -> Iterator[str]:
    args = command.args
    lacking = [*_NOT_IN_LOCAL_LAYERS.split(), "parallel_linear_impl"]
    if command.task.packs_documents:
        lacking.append(command.task.switch)
    if not args.num_experts:
        lacking.append("qk_l2_norm")  # Dense layers leave it out, and say nothing.
    if mtp_has_own_tables(args):
        lacking.append("num_nextn_predict_layers")
    if args.no_persist_layer_norm:  # Then its norms are torch's, not Apex's.
        lacking.append("layernorm_zero_centered_gamma")
        if args.tensor_model_parallel_size > 1:
            lacking.append("sequence_parallel")
    for dest in filter(command.changed, lacking):
        text = f"{command.spell(dest)} is not supported by --transformer-impl local. Use torch."
        yield Problem(text, dest, "transformer_impl")


def _odd_rotary_size(command: Command) -> Iterator[str]:
    args = command.args
    if args.multi_latent_attention:
        size, flags = args.qk_pos_emb_head_dim, command.spell("qk_pos_emb_head_dim")
    elif args.kv_channels:
        size, flags = args.kv_channels, command.spell("kv_channels")
    else:
        size, spare = divmod(args.hidden_size or 0, args.num_attention_heads or 1)
        size, flags = 0 if spare else size, "--hidden-size / --num-attention-heads"
    if args.position_embedding_type in ("rope", "yarn") and args.rotary_percent == 1 and size % 2:
        yield f"rotary positions turn pairs of channels, so {flags} must be even."


def _document_mask(command: Command) -> str | None:
    """The dest of the flag that keeps documents apart, if one does."""
    if command.task.packs_documents:
        return command.task.switch
    masks = ("reset_attention_mask", "dataloader_inter_document_masking")
    return next(filter(command.changed, masks), None)


def _documents_across_ranks(command: Command) -> Iterator[str]:
    """TE takes each document to be shared out by itself, and only packed samples are padded so."""
    args, mask = command.args, _document_mask(command)
    on_te = args.transformer_impl == "transformer_engine"
    if on_te and args.context_parallel_size > 1 and mask and not command.task.packs_documents:
        yield (
            f"with {command.spell('context_parallel_size')}, Transformer Engine would misplace "
            f"the documents that {command.flag(mask)} keeps apart. Use --transformer-impl torch, "
            "or leave one of the two out."
        )


def _uncapturable(command: Command) -> Iterator[str]:
    """A CUDA graph cannot hold a step that reads from the device, as our loss and masks do."""
    args, mask = command.args, _document_mask(command)
    flags = " ".join(map(command.spell, filter(command.changed, _CUDA_GRAPHS.split())))
    if args.transformer_impl != "torch" or not flags:
        return
    modules = args.cuda_graph_modules or args.cuda_graph_scope_deprecated or ["full"]
    if "full_iteration" in flags:
        yield (
            f"{flags} cannot capture the loss of --transformer-impl torch. Leave it out, or use "
            "transformer_engine."
        )
    elif mask and any(name in str(modules) for name in ("full", "attn")):
        yield (
            f"with --transformer-impl torch, {flags} would replay the first batch's documents of "
            f"{command.flag(mask)}. Leave attention out of --cuda-graph-modules."
        )


def _mtp_across_documents(command: Command) -> Iterator[str]:
    """Only our own MTP loss knows where a mask's documents end."""
    args, mask = command.args, _document_mask(command)
    if not (args.mtp_num_layers and mask) or mtp_has_own_tables(args):
        return
    culprits = {"torch": list(filter(command.changed, NEED_LOGITS)), "local": ["transformer_impl"]}
    for dest in culprits.get(args.transformer_impl, []):
        yield Problem(
            f"with {command.spell(dest)}, MTP's targets would cross the documents that "
            f"{command.flag(mask)} keeps apart. Leave one of them out.",
            dest,
        )


def _unsupported_combinations(command: Command) -> Iterator[str]:
    args = command.args
    if args.mtp_num_layers and args.position_embedding_type not in ("rope", "none"):
        flag = "num_nextn_predict_layers" if args.num_nextn_predict_layers else "mtp_num_layers"
        text = f"{command.spell(flag)} needs --position-embedding-type rope."
        yield Problem(text, flag, "position_embedding_type")
    if mtp_has_own_tables(args):
        need_one_head = """
            mtp_kl_loss_weight mtp_use_repeated_layer mtp_detach_heads freeze_base_model_for_mtp
            defer_embedding_wgrad_compute overlap_moe_expert_parallel_comm
        """
        for dest in filter(command.changed, need_one_head.split()):
            yield f"{command.spell(dest)} needs --share-mtp-embedding-and-output-weight."
    yield from _mtp_across_documents(command)
    if args.multi_latent_attention and args.position_embedding_type == "yarn":
        yield "for latent attention with YaRN, use --position-embedding-type rope --rope-type yarn."
    whole_sequences = args.tensor_model_parallel_size > 1 and not args.sequence_parallel
    if args.num_experts and whole_sequences and not args.skip_train:
        yield (
            f"{command.spell('num_experts')} with {command.spell('tensor_model_parallel_size')} "
            "needs --sequence-parallel."
        )
    if args.mla_down_proj_fusion and args.tensor_model_parallel_size > 1 and not args.skip_train:
        yield (
            f"with {command.spell('tensor_model_parallel_size')}, --mla-down-proj-fusion gives the "
            "rotary key a wrong gradient in megatron-core 0.21. Leave it out."
        )

    if args.parallel_linear_impl != "megatron":
        linears = command.spell("parallel_linear_impl")
        if args.parallel_linear_impl == "flux" and not (args.bf16 or args.fp16):
            yield f"{linears} needs --bf16 or --fp16. --parallel-linear-impl overlap runs in fp32."
        for dest in filter(
            command.changed, ("fp8", "fp4", "tp_comm_overlap", "delay_wgrad_compute")
        ):
            yield f"{command.spell(dest)} needs the linears that {linears} replaces."

    for kind in set(args.cp_comm_type) - {"p2p", "a2a", "allgather", "all_gather", "a2a+p2p"}:
        yield f"--cp-comm-type {kind}: choose from p2p, all_gather, a2a, a2a+p2p."
    splitters = args.tensor_model_parallel_size * args.context_parallel_size
    trades_heads = "a2a" in args.cp_comm_type and args.context_parallel_size > 1
    if trades_heads and (args.num_attention_heads or 0) % splitters:
        yield (
            f"--cp-comm-type a2a shares {command.spell('num_attention_heads')} among {splitters} "
            "tensor- and context-parallel ranks, which does not come out even. Use all_gather."
        )
