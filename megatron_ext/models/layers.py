"""Layer specs: Megatron's own transformer layer, filled with a backend's kernels."""

from collections.abc import Sequence

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.backends import BackendSpecProvider
from megatron.core.models.gpt.gpt_layer_specs import get_mlp_module_spec_for_backend
from megatron.core.ops.norm.torch_norm import L2Norm
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import (
    ModuleSpec,
    TransformerConfig,
    TransformerLayer,
    TransformerLayerSubmodules,
)
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType, LayerType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.multi_latent_attention import MLASelfAttentionSubmodules
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from megatron_ext.models.latent_attention import LatentAttention

# Transformer Engine fuses each norm into the linear after it, and checkpoints use its names.
_ATTENTION_KEYS = {"input_layernorm.": "self_attention.linear_qkv.layer_norm_"}
_LATENT_ATTENTION_KEYS = {
    "self_attention.q_layernorm.": "self_attention.linear_q_up_proj.layer_norm_",
    "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj.layer_norm_",
}
_DENSE_MLP_KEYS = {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"}
FUSED_NORM_KEYS = _ATTENTION_KEYS | _LATENT_ATTENTION_KEYS | _DENSE_MLP_KEYS

# The `local` layers give the norm before the experts a dense MLP's name, unlike all others.
LOCAL_MOE_KEY_ALIASES = {stored: ours for ours, stored in _DENSE_MLP_KEYS.items()}


def decoder_spec(
    config: TransformerConfig, backend: BackendSpecProvider, vp_stage: int | None, pp_rank: int
) -> TransformerBlockSubmodules:
    """The layers of one pipeline stage."""
    indices = layers_of_stage(config, vp_stage, pp_rank)
    return TransformerBlockSubmodules(
        layer_specs=[layer_spec(config, backend, index) for index in indices],
        layer_norm=_norm(config, backend),
    )


def layers_of_stage(config: TransformerConfig, vp_stage: int | None, pp_rank: int) -> Sequence[int]:
    layout = config.pipeline_model_parallel_layout
    if layout is not None:
        return layout.get_layer_id_list(LayerType.decoder, vp_stage, pp_rank)
    first = get_transformer_layer_offset(config, vp_stage, pp_rank)
    return range(first, first + get_num_layers_to_build(config, vp_stage, pp_rank))


def layer_spec(config: TransformerConfig, backend: BackendSpecProvider, index: int) -> ModuleSpec:
    experts = config.num_moe_experts if has_experts(config, index) else None
    attention, keys = _attention(config, backend)
    submodules = TransformerLayerSubmodules(
        input_layernorm=_norm(config, backend),
        self_attention=attention,
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=_norm(config, backend),
        mlp=get_mlp_module_spec_for_backend(backend, experts, config.moe_grouped_gemm),
        mlp_bda=get_bias_dropout_add,
        sharded_state_dict_keys_map=keys if experts else keys | _DENSE_MLP_KEYS,
    )
    return ModuleSpec(TransformerLayer, submodules=submodules)


def has_experts(config: TransformerConfig, index: int) -> bool:
    pattern = config.moe_layer_freq
    return index % pattern == 0 if isinstance(pattern, int) else bool(pattern[index])


def _norm(config: TransformerConfig, backend: BackendSpecProvider) -> type:
    return backend.layer_norm(rms_norm=config.normalization == "RMSNorm")


def _attention(
    config: TransformerConfig, backend: BackendSpecProvider
) -> tuple[ModuleSpec, dict[str, str]]:
    """The attention's spec, and the names that checkpoints give its norms."""
    qk_norm = _norm(config, backend) if config.qk_layernorm else IdentityOp
    causal = {"attn_mask_type": AttnMaskType.causal}
    if config.multi_latent_attention:
        latent = MLASelfAttentionSubmodules(
            linear_q_proj=backend.column_parallel_linear(),
            linear_q_down_proj=ColumnParallelLinear,
            linear_q_up_proj=backend.column_parallel_linear(),
            linear_kv_down_proj=ColumnParallelLinear,
            linear_kv_up_proj=backend.column_parallel_linear(),
            core_attention=backend.core_attention(),
            linear_proj=backend.row_parallel_linear(),
            q_layernorm=qk_norm,
            kv_layernorm=qk_norm,
        )
        return ModuleSpec(LatentAttention, causal, latent), _LATENT_ATTENTION_KEYS
    submodules = SelfAttentionSubmodules(
        linear_qkv=backend.column_parallel_linear(),
        core_attention=backend.core_attention(),
        linear_proj=backend.row_parallel_linear(),
        q_layernorm=L2Norm if config.qk_l2_norm else qk_norm,
        k_layernorm=L2Norm if config.qk_l2_norm else qk_norm,
    )
    return ModuleSpec(SelfAttention, causal, submodules), _ATTENTION_KEYS
