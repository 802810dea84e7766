"""The Qwen families. Qwen2 has biases on its queries, keys and values, and Qwen3 has QK norms.

Their sliding window has a switch, and in the dense models it applies to some layers only.
"""

from argparse import Namespace
from typing import Any

from megatron_ext.convert.families.llama import EXPERTS, gated_mlp, like_llama
from megatron_ext.convert.mapping import rules
from megatron_ext.convert.mapping.rules import Rule, Values, implies, only, opposite, same

_SWITCHED_WINDOW = Rule(
    rules.WINDOW.read,
    lambda model: rules.WINDOW.write(model) | {"use_sliding_window": bool(model.window_size)},
    "sliding_window use_sliding_window max_window_layers",
)


def _write_layer_windows(model: Namespace) -> Values:
    values = _SWITCHED_WINDOW.write(model) | rules.LAYER_WINDOWS.write(model)
    kinds = [*values["layer_types"], "sliding_attention"]
    return values | {"max_window_layers": kinds.index("sliding_attention")}


_LAYER_WINDOWS = Rule(
    rules.LAYER_WINDOWS.read, _write_layer_windows, f"{_SWITCHED_WINDOW.keys} layer_types"
)


def _read_sparse_layers(config: Any) -> Values:
    has_experts = [
        layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0
        for layer in range(config.num_hidden_layers)
    ]
    return rules.expert_layers(has_experts)


def _write_sparse_layers(model: Namespace) -> Values:
    dense = [layer for layer, has_experts in enumerate(model.moe_layer_freq) if not has_experts]
    return {"decoder_sparse_step": 1, "mlp_only_layers": dense}


_SPARSE_LAYERS = Rule(
    _read_sparse_layers, _write_sparse_layers, "decoder_sparse_step mlp_only_layers"
)
QWEN3_ATTENTION = (rules.HEADS, only(attention_bias=False), implies(qk_layernorm=True))
ROUTED = (
    rules.ROUTER,
    same(num_experts="num_experts", moe_intermediate_size="moe_ffn_hidden_size"),
)
SPARSE = (*ROUTED, _SPARSE_LAYERS, opposite("norm_topk_prob", "moe_router_pre_softmax"))
SHARED_EXPERT = (
    same(shared_expert_intermediate_size="moe_shared_expert_intermediate_size"),
    implies(moe_shared_expert_gate=True),
)
WITH_SHARED_EXPERT = {
    **EXPERTS,
    **gated_mlp("mlp.shared_experts", "mlp.shared_expert"),
    "mlp.shared_experts": "mlp.shared_expert_gate",
}

QWEN2 = like_llama("qwen2", "Qwen2", rules.HEADS, _LAYER_WINDOWS, implies(add_qkv_bias=True))

QWEN2_MOE = like_llama(
    "qwen2_moe",
    "Qwen2Moe",
    rules.HEADS,
    same(qkv_bias="add_qkv_bias"),
    _LAYER_WINDOWS,
    *SPARSE,
    *SHARED_EXPERT,
    inner=WITH_SHARED_EXPERT,
)

QWEN3 = like_llama("qwen3", "Qwen3", *QWEN3_ATTENTION, _LAYER_WINDOWS)

QWEN3_MOE = like_llama(
    "qwen3_moe", "Qwen3Moe", *QWEN3_ATTENTION, _SWITCHED_WINDOW, *SPARSE, inner=EXPERTS
)
