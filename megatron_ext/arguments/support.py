"""Features that the chosen layers lack. They are refused by name, never run wrongly."""

from collections.abc import Iterator

from megatron_ext.arguments.command import Command

# Models that only Transformer Engine's layers can build.
_NOT_IN_TORCH_LAYERS = """
    experimental_attention_variant enable_mhc_connections wide_residual_num_streams qk_clip
    heterogeneous_layers_config_path heterogeneous_layers_config_encoded_json moe_latent_size
    moe_shortcut_connection sequence_packing_scheduler dynamic_context_parallel use_varlen_dataset
    use_kitchen_attention attention_cp_layout spec
"""
_NOT_IN_LOCAL_LAYERS = """
    multi_latent_attention context_parallel_size dataloader_inter_document_masking sft
"""
# Jobs that need another entry point than a GPT's.
_NOT_A_GPT_RUN = """
    perform_rl_step vision_pretraining hybrid_layer_pattern hybrid_override_pattern
    is_hybrid_model inprocess_restart lazy_mpu_init
"""


def unsupported(command: Command) -> Iterator[str]:
    args = command.args

    def among(dests: str) -> list[str]:
        return [command.spell(dest) for dest in dests.split() if command.changed(dest)]

    for flag in among(_NOT_A_GPT_RUN):
        yield f"{flag} is not supported by this GPT launcher. It needs Megatron-LM's own script."
    if args.position_embedding_type in ("relative", "mrope"):
        yield f"{command.spell('position_embedding_type')} is not for text GPTs. Use rope."

    if args.transformer_impl == "torch":
        lacking = among(_NOT_IN_TORCH_LAYERS)
        if args.window_size and args.window_size[1] > 0:
            lacking.append(f"{command.spell('window_size')}, which looks ahead,")
        for flag in lacking:
            yield (
                f"{flag} is not supported by --transformer-impl torch. "
                "Leave it out, or use transformer_engine on a GPU."
            )
    if args.transformer_impl == "local":
        lacking = among(_NOT_IN_LOCAL_LAYERS)
        lacking += [] if args.num_experts else among("qk_l2_norm")  # Silently left out there.
        if args.no_persist_layer_norm:  # Then its norms are torch's, not Apex's.
            lacking += among("layernorm_zero_centered_gamma")
            lacking += among("sequence_parallel") if args.tensor_model_parallel_size > 1 else []
        for flag in lacking:
            yield f"{flag} is not supported by --transformer-impl local. Use torch."
