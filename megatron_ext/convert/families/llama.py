"""Llama, and what the families that descend from it share: RoPE, RMSNorm and SwiGLU."""

from typing import Any

from megatron_ext.convert.mapping import rules
from megatron_ext.convert.mapping.family import Family
from megatron_ext.convert.mapping.rope import ROPE
from megatron_ext.convert.mapping.rules import Rule, Values, implies, only, opposite, refusal, same


def gated_mlp(ours: str, theirs: str, names: str = "gate_proj up_proj down_proj") -> dict[str, str]:
    """The names of a gated MLP's linears. Megatron fuses the gate and the up projection."""
    gate, up, down = (f"{theirs}.{name}" for name in names.split())
    return {f"{ours}.linear_fc1": f"{gate} {up}", f"{ours}.linear_fc2": down}


MLP_WIDTH = same(intermediate_size="ffn_hidden_size")
SILU = only(hidden_act="silu")
_RULES = (
    same(
        num_hidden_layers="num_layers",
        hidden_size="hidden_size",
        num_attention_heads="num_attention_heads",
        max_position_embeddings="max_position_embeddings",
        rms_norm_eps="layernorm_epsilon",
        attention_dropout="attention_dropout",
    ),
    opposite("tie_word_embeddings", "untie_embeddings_and_output_weights"),
    MLP_WIDTH,
    SILU,
    implies(swiglu=True, normalization="RMSNorm", add_bias_linear=False, hidden_dropout=0.0),
    ROPE,
)
_LAYER = {
    "input_layernorm": "input_layernorm",
    "self_attention.linear_qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "self_attention.q_layernorm": "self_attn.q_norm",
    "self_attention.k_layernorm": "self_attn.k_norm",
    "self_attention.linear_proj": "self_attn.o_proj",
    "pre_mlp_layernorm": "post_attention_layernorm",
    **gated_mlp("mlp", "mlp"),
}
EXPERTS = {"mlp.router": "mlp.gate", **gated_mlp("mlp.experts.{}", "mlp.experts.{}")}
"""The usual names of a layer's router and routed experts."""


def like_llama(
    model_type: str,
    name: str,
    *more: Rule,
    without: tuple[Rule, ...] = (),
    inner: dict[str, str] | None = None,
    **fields: Any,
) -> Family:
    """A family with Llama's rules and names, and `more` rules and `inner` names of its own.

    A later rule wins over an earlier one.
    """
    return Family(
        model_type,
        f"{name}ForCausalLM",
        (*(rule for rule in _RULES if rule not in without), *more),
        base="model.",
        layers="layers",
        outer={"embedding.word_embeddings": "embed_tokens", "decoder.final_layernorm": "norm"},
        inner=_LAYER | (inner or {}),
        **fields,
    )


def _read_biases(config: Any) -> Values:
    if config.attention_bias != config.mlp_bias:
        reason = "in Megatron one switch covers attention_bias and mlp_bias"
        raise refusal("attention_bias", config.attention_bias, reason)
    return {"add_bias_linear": config.mlp_bias}


BIASES = Rule(
    _read_biases,
    lambda model: dict.fromkeys(("attention_bias", "mlp_bias"), model.add_bias_linear),
    "attention_bias mlp_bias",
)

LLAMA = like_llama("llama", "Llama", rules.HEADS, BIASES)
