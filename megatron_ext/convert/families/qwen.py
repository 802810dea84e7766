"""The Qwen families. Qwen2 has biases on its queries, keys and values, and Qwen3 has QK norms.

Their sliding window has a switch, and in the dense models it applies to some layers only.
"""

from argparse import Namespace
from typing import Any

from megatron_ext.convert.families import rules
from megatron_ext.convert.families.llama import EXPERTS, like_llama
from megatron_ext.convert.families.rules import Rule, Values, implies, only, opposite, same

_SWITCHED_WINDOW = Rule(
    rules.WINDOW.read,
    lambda model: rules.WINDOW.write(model) | {"use_sliding_window": bool(model.window_size)},
    "sliding_window use_sliding_window max_window_layers",
)


def _read_layer_windows(config: Any) -> Values:
    slides = [int(kind == "sliding_attention") for kind in config.layer_types]
    if not any(slides):
        return {}
    return rules.WINDOW.read(config) | {"window_attn_skip_freq": slides}


def _write_layer_windows(model: Namespace) -> Values:
    slides = model.window_attn_skip_freq or [bool(model.window_size)] * model.num_layers
    return _SWITCHED_WINDOW.write(model) | {
        "max_window_layers": slides.index(1) if any(slides) else model.num_layers,
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
    }


_LAYER_WINDOWS = Rule(
    _read_layer_windows, _write_layer_windows, f"{_SWITCHED_WINDOW.keys} layer_types"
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
_QWEN3_ATTENTION = (rules.HEADS, only(attention_bias=False), implies(qk_layernorm=True))

QWEN2 = like_llama("qwen2", "Qwen2", rules.HEADS, _LAYER_WINDOWS, implies(add_qkv_bias=True))

QWEN3 = like_llama("qwen3", "Qwen3", *_QWEN3_ATTENTION, _LAYER_WINDOWS)

QWEN3_MOE = like_llama(
    "qwen3_moe",
    "Qwen3Moe",
    *_QWEN3_ATTENTION,
    _SWITCHED_WINDOW,
    _SPARSE_LAYERS,
    rules.ROUTER,
    same(num_experts="num_experts", moe_intermediate_size="moe_ffn_hidden_size"),
    opposite("norm_topk_prob", "moe_router_pre_softmax"),
    inner=EXPERTS,
)
