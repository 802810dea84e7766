"""Upstream's hybrid stack on our kernels, for attention, MLPs, experts, Mamba and gated delta nets.

Upstream has only a spec for Transformer Engine. Checkpoints move between the two.
"""

import dataclasses

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.backends import BackendSpecProvider
from megatron.core.models.gpt.gpt_layer_specs import get_mlp_module_spec_for_backend
from megatron.core.models.hybrid.hybrid_block import HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
from megatron.core.ssm.mamba_layer import MambaLayerSubmodules
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayerSubmodules

from megatron_ext.models.delta_net import NORM_KEYS, delta_net_spec
from megatron_ext.models.layers import FUSED_NORM_KEYS, layer_spec
from megatron_ext.models.mamba import Mamba, MambaWithinDocuments


def stack_spec(config: TransformerConfig, backend: BackendSpecProvider) -> ModuleSpec:
    """Each kind of layer is one half of a GPT's."""
    upstreams = hybrid_stack_spec.submodules
    whole = layer_spec(config, backend, 0).submodules
    norm = whole.input_layernorm

    def stored_as_fused(name: str) -> dict[str, str]:
        return {name: FUSED_NORM_KEYS[name]}

    def feed_forward(experts: int | None) -> TransformerLayerSubmodules:
        return TransformerLayerSubmodules(
            pre_mlp_layernorm=norm,
            mlp=get_mlp_module_spec_for_backend(backend, experts, config.moe_grouped_gemm),
            mlp_bda=get_bias_dropout_add,
            sharded_state_dict_keys_map={} if experts else stored_as_fused("pre_mlp_layernorm."),
        )

    attention = TransformerLayerSubmodules(
        input_layernorm=norm,
        self_attention=whole.self_attention,
        self_attn_bda=get_bias_dropout_add,
        sharded_state_dict_keys_map=stored_as_fused("input_layernorm."),
    )
    delta_net = TransformerLayerSubmodules(
        input_layernorm=norm,
        self_attention=delta_net_spec(config, backend),
        self_attn_bda=get_bias_dropout_add,
        sharded_state_dict_keys_map=NORM_KEYS,
    )
    mamba = MambaLayerSubmodules(
        norm=norm,
        mixer=ModuleSpec(Mamba, params={"backend": backend}),
        mamba_bda=get_bias_dropout_add,
        sharded_state_dict_keys_map={"norm.": "mixer.in_proj.layer_norm_"},
    )
    block = upstreams.mtp_block_spec
    (depth,) = block.submodules.layer_specs
    linear = backend.column_parallel_linear()
    depth = _with(depth, enorm=norm, hnorm=norm, layer_norm=norm)
    depth = _with(depth, eh_proj=linear, e_proj=linear, h_proj=linear)
    layers = HybridStackSubmodules(
        attention_layer=ModuleSpec(upstreams.attention_layer.module, submodules=attention),
        mlp_layer=ModuleSpec(upstreams.mlp_layer.module, submodules=feed_forward(None)),
        moe_layer=ModuleSpec(
            upstreams.moe_layer.module, submodules=feed_forward(config.num_moe_experts)
        ),
        gdn_layer=ModuleSpec(upstreams.gdn_layer.module, submodules=delta_net),
        mamba_layer=ModuleSpec(MambaWithinDocuments, submodules=mamba),
        mtp_block_spec=_with(block, layer_specs=[depth]),
        final_norm=norm,
    )
    return ModuleSpec(hybrid_stack_spec.module, submodules=layers)


def _with(spec: ModuleSpec, **submodules: object) -> ModuleSpec:
    return dataclasses.replace(spec, submodules=dataclasses.replace(spec.submodules, **submodules))
