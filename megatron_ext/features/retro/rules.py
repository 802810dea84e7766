"""What a Retro model can be combined with."""

import os
from collections.abc import Iterator

from megatron.core.transformer.enums import AttnBackend

from megatron_ext.arguments.command import Command

_NOT_WITH_A_PROJECT = """
    fim_data use_varlen_dataset sequence_packing_scheduler full_validation train_full_dataset
    phase_transition_iterations multiple_validation_sets mid_level_dataset_surplus
"""
_NOT_WITH_RETRIEVAL = """
    pipeline_model_parallel_size context_parallel_size multi_latent_attention mtp_num_layers
    num_nextn_predict_layers reset_attention_mask dataloader_inter_document_masking spec
    use_megatron_fsdp use_torch_fsdp2 cuda_graph_impl experimental_attention_variant
    enable_mhc_connections wide_residual_num_streams heterogeneous_layers_config_path
    overlap_moe_expert_parallel_comm attention_output_gate
"""


def retro_problems(command: Command) -> Iterator[str]:
    args = command.args
    lacking = _NOT_WITH_A_PROJECT if args.retro_project_dir or args.retro_add_retriever else ""
    if args.retro_add_retriever:
        lacking += _NOT_WITH_RETRIEVAL
        lacking += " sequence_parallel" if args.tensor_model_parallel_size > 1 else ""
    yield from command.refusing(lacking, "Retro")
    if not args.retro_add_retriever:
        return
    if not (args.retro_project_dir or args.mock_data):
        yield "--retro-add-retriever needs --retro-project-dir, from megatron-ext retro build."
    if max(args.retro_layers or [0]) > (args.num_layers or args.encoder_num_layers or 10**9):
        yield f"{command.spell('retro_layers')} is beyond {command.spell('num_layers')}."
    if args.mock_data and not args.skip_train and (args.seq_length or 0) % args.retro_chunk_length:
        yield (
            f"{command.spell('seq_length')} is not a multiple of "
            f"{command.spell('retro_chunk_length')}."
        )
    retrieved = args.retro_chunk_length * args.retro_num_retrieved_chunks
    is_learned = args.position_embedding_type == "learned_absolute"
    if is_learned and retrieved > (args.max_position_embeddings or retrieved):
        yield f"{retrieved}-token neighbours exceed {command.spell('max_position_embeddings')}."
    if args.retro_freeze_base and not (args.load or args.pretrained_checkpoint):
        yield "--retro-freeze-base needs a GPT to start from: give --pretrained-checkpoint."


def follow_nvte_variables(command: Command) -> None:
    """Older Retro scripts export these, and Megatron then insists on the backend that they mean."""
    args = command.args
    are_off = all(os.environ.get(name) == "0" for name in ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN"))
    uses_them = args.retro_project_dir and args.transformer_impl == "transformer_engine"
    if uses_them and are_off and not command.given("attention_backend"):
        args.attention_backend = AttnBackend.unfused
        command.notices.append(
            "NVTE_FLASH_ATTN=0 and NVTE_FUSED_ATTN=0 choose --attention-backend unfused. Retro no "
            "longer needs them, and is faster without."
        )
