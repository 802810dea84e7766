"""Qwen3-Next and Qwen3.5: gated delta layers between layers of gated attention.

They differ in how the files order the rows of a gated delta net's input linear.
"""

from argparse import Namespace
from typing import Any

from torch import Tensor

from megatron_ext.convert.families import qwen
from megatron_ext.convert.families.llama import MLP_WIDTH, like_llama
from megatron_ext.convert.mapping.packing import Packing
from megatron_ext.convert.mapping.rope import PARTIAL_ROPE, ROPE
from megatron_ext.convert.mapping.rules import Rule, Values, implies, moot, only, same
from megatron_ext.convert.modules import delta_rows


def _read_layer_kinds(config: Any) -> Values:
    is_linear = [int(kind == "linear_attention") for kind in config.layer_types]
    return {"experimental_attention_variant": "gdn", "linear_attention_freq": is_linear}


def _write_layer_kinds(model: Namespace) -> Values:
    is_linear = model.linear_attention_freq or [0] * model.num_layers
    return {"layer_types": ["linear_attention" if each else "full_attention" for each in is_linear]}


def _delta(stored: str, module: str, names: str, by_key_head: bool = False) -> Packing:
    """The rows of these parts follow one another: in the whole tensor, or for each key head."""

    def rows(model: Namespace) -> list[int]:
        return [delta_rows(model)[name] for name in names.split()]

    def shape(model: Namespace) -> tuple[int, ...]:
        columns = (1, model.linear_conv_kernel_dim) if module == "conv1d" else (model.hidden_size,)
        return (sum(rows(model)), *columns)

    def parts(tensor: Tensor, model: Namespace) -> dict[str, Tensor]:
        heads = model.linear_num_key_heads if by_key_head else 1
        views = tensor.unflatten(0, (heads, -1)).split([n // heads for n in rows(model)], dim=1)
        keys = (f"linear_attn.{module}.weight.{name}" for name in names.split())
        return dict(zip(keys, views, strict=True))

    return Packing(f"linear_attn.{stored}.weight", shape, parts)


def _queries_then_gates(tensor: Tensor, model: Namespace) -> dict[str, Tensor]:
    """In the files each head has its gate behind it. In Megatron each group of heads has."""
    by_head = tensor.unflatten(0, (model.num_query_groups, -1, 2, model.kv_channels))
    return {"self_attn.q_proj.weight": by_head.transpose(1, 2)}


def _stacked(stored: str, *linears: str) -> Packing:
    """Some of Qwen3.5's releases have all experts' weights as one."""

    def shape(model: Namespace) -> tuple[int, ...]:
        hidden, inner = model.hidden_size, model.moe_ffn_hidden_size
        return (model.num_experts, *((hidden, inner) if len(linears) == 1 else (2 * inner, hidden)))

    def parts(tensor: Tensor, _: Namespace) -> dict[str, Tensor]:
        return {
            f"mlp.experts.{number}.{linear}.weight": rows
            for number, own in enumerate(tensor)
            for linear, rows in zip(linears, own.chunk(len(linears)), strict=True)
        }

    return Packing(f"mlp.experts.{stored}", shape, parts, is_written=False)


_RULES = (
    *qwen.QWEN3_ATTENTION,
    PARTIAL_ROPE,
    Rule(_read_layer_kinds, _write_layer_kinds, "layer_types full_attention_interval"),
    same(
        linear_conv_kernel_dim="linear_conv_kernel_dim",
        linear_key_head_dim="linear_key_head_dim",
        linear_value_head_dim="linear_value_head_dim",
        linear_num_key_heads="linear_num_key_heads",
        linear_num_value_heads="linear_num_value_heads",
    ),
    moot("mtp_num_hidden_layers mtp_use_dedicated_embeddings mamba_ssm_dtype use_sliding_window"),
    implies(attention_output_gate=True, layernorm_zero_centered_gamma=True, plain_delta_norm=True),
)
_LAYER = {
    **qwen.WITH_SHARED_EXPERT,
    "self_attention": "linear_attn",
    "self_attention.in_proj": "linear_attn.in_proj",
    "self_attention.conv1d": "linear_attn.conv1d",
    "self_attention.out_norm": "linear_attn.norm",
    "self_attention.out_proj": "linear_attn.out_proj",
}
_PACKINGS = (
    _delta("conv1d", "conv1d", "query key value"),
    Packing(
        "self_attn.q_proj.weight",
        lambda model: (2 * model.num_attention_heads * model.kv_channels, model.hidden_size),
        _queries_then_gates,
    ),
)
_RULES_3_5 = (*_RULES, only(attn_output_gate=True, mlp_only_layers=[]))
_PACKINGS_3_5 = (
    *_PACKINGS,
    _delta("in_proj_qkv", "in_proj", "query key value"),
    _delta("in_proj_z", "in_proj", "z"),
    _delta("in_proj_b", "in_proj", "beta"),
    _delta("in_proj_a", "in_proj", "alpha"),
)

QWEN3_NEXT = like_llama(
    "qwen3_next",
    "Qwen3Next",
    *_RULES,
    *qwen.SPARSE,
    *qwen.SHARED_EXPERT,
    without=(ROPE,),
    inner=_LAYER,
    left_out="mtp.",
    packings=(
        *_PACKINGS,
        _delta("in_proj_qkvz", "in_proj", "query key value z", by_key_head=True),
        _delta("in_proj_ba", "in_proj", "beta alpha", by_key_head=True),
    ),
)

QWEN3_5 = like_llama(
    "qwen3_5_text",
    "Qwen3_5",
    *_RULES_3_5,
    without=(ROPE,),
    inner=_LAYER,
    left_out="mtp.",
    packings=_PACKINGS_3_5,
)

QWEN3_5_MOE = like_llama(
    "qwen3_5_moe_text",
    "Qwen3_5Moe",
    *_RULES_3_5,
    same(moe_intermediate_size="ffn_hidden_size"),  # It has no dense MLP to give one.
    *qwen.ROUTED,
    *qwen.SHARED_EXPERT,
    without=(ROPE, MLP_WIDTH),
    inner=_LAYER,
    left_out="mtp.",
    packings=(
        *_PACKINGS_3_5,
        _stacked("gate_up_proj", "gate_proj", "up_proj"),
        _stacked("down_proj", "down_proj"),
    ),
)
