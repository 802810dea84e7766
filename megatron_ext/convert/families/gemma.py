"""Gemma 3: norms around each branch, and a second rotary base for the layers with a window."""

from argparse import Namespace
from typing import Any

from megatron_ext.convert.families.llama import SILU, like_llama
from megatron_ext.convert.mapping import rules
from megatron_ext.convert.mapping.rope import ROPE, read_rope
from megatron_ext.convert.mapping.rules import Rule, Values, implies, moot, only, refusal


def _read_both_ropes(config: Any) -> Values:
    parameters = config.rope_parameters
    values = read_rope(parameters["full_attention"])
    if "sliding_attention" not in config.layer_types:
        return values
    windowed = read_rope(parameters["sliding_attention"])
    is_scaled = windowed.keys() != {"position_embedding_type", "rotary_base"}
    if is_scaled or values["position_embedding_type"] != "rope":
        raise refusal("rope_parameters", parameters, "only full attention scales, and not by YaRN")
    return values | {"window_rotary_base": windowed["rotary_base"]}


def _write_both_ropes(model: Namespace) -> Values:
    windowed = model.window_rotary_base or model.rotary_base
    return ROPE.write(model) | {"rope_local_base_freq": float(windowed)}


def _read_scale(config: Any) -> Values:
    channels = config.query_pre_attn_scalar
    return {"attention_scale_channels": None if channels == config.head_dim else channels}


GEMMA3 = like_llama(
    "gemma3_text",
    "Gemma3",
    rules.HEADS,
    rules.LAYER_WINDOWS,
    Rule(_read_both_ropes, _write_both_ropes, f"{ROPE.keys} rope_local_base_freq"),
    Rule(
        _read_scale,
        lambda model: {
            "query_pre_attn_scalar": model.attention_scale_channels or model.kv_channels
        },
        "query_pre_attn_scalar",
    ),
    only(hidden_activation="gelu_pytorch_tanh", attention_bias=False),
    only(attn_logit_softcapping=None, final_logit_softcapping=None),
    only(use_bidirectional_attention=False),
    moot("sliding_window_pattern _sliding_window_pattern cache_implementation"),
    implies(swiglu=False, tanh_geglu=True, bias_gelu_fusion=False, scale_embedding=True),
    implies(norm_placement="around", layernorm_zero_centered_gamma=True, qk_layernorm=True),
    without=(ROPE, SILU),
    inner={
        "self_attn_bda.norm": "post_attention_layernorm",
        "pre_mlp_layernorm": "pre_feedforward_layernorm",
        "mlp_bda.norm": "post_feedforward_layernorm",
    },
)
