"""Nemotron-H: a hybrid model, each of whose layers is Mamba 2, attention, an MLP or experts."""

from argparse import Namespace
from typing import Any

from torch import Tensor

from megatron_ext.convert.families.deepseek import SIGMOID_ROUTER
from megatron_ext.convert.mapping.family import Family
from megatron_ext.convert.mapping.packing import Packing
from megatron_ext.convert.mapping.rules import (
    HEADS,
    Rule,
    Values,
    implies,
    moot,
    only,
    opposite,
    refusal,
    same,
)
from megatron_ext.convert.modules import mamba_rows
from megatron_ext.models.mamba import NORM_EPSILON, TAPS

_MIXTURE = (
    same(
        n_routed_experts="num_experts",
        num_experts_per_tok="moe_router_topk",
        moe_intermediate_size="moe_ffn_hidden_size",
        moe_shared_expert_intermediate_size="moe_shared_expert_intermediate_size",
        routed_scaling_factor="moe_router_topk_scaling_factor",
    ),
    only(moe_latent_size=None, n_shared_experts=1),
    *SIGMOID_ROUTER,
)


def _read_layers(config: Any) -> Values:
    if tuple(config.time_step_limit) != (0, float("inf")):
        raise refusal("time_step_limit", config.time_step_limit, "Megatron's Mamba has no limit")
    pattern = config.hybrid_override_pattern
    values = {"hybrid_layer_pattern": pattern, "num_layers": len(pattern)}
    for rule in _MIXTURE if "E" in pattern else ():
        values |= rule.read(config)
    return values


def _write_layers(model: Namespace) -> Values:
    pattern = model.hybrid_layer_pattern or "*-" * model.num_layers
    values = {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    for rule in _MIXTURE if "E" in pattern else ():
        values |= rule.write(model)
    return values


_LAYERS = Rule(
    _read_layers,
    _write_layers,
    "hybrid_override_pattern layers_block_type num_hidden_layers time_step_limit "
    + " ".join(rule.keys for rule in _MIXTURE),
)


def _in_parts(stored: str, names: str) -> Packing:
    """One of Mamba's tensors, in which the rows of these parts follow one another."""

    def rows(model: Namespace) -> list[int]:
        return [mamba_rows(model)[name] for name in names.split()]

    def shape(model: Namespace) -> tuple[int, ...]:
        columns = {"in_proj.weight": (model.hidden_size,), "conv1d.weight": (1, TAPS)}
        return (sum(rows(model)), *columns.get(stored, ()))

    def parts(tensor: Tensor, model: Namespace) -> dict[str, Tensor]:
        keys = (f"mixer.{stored}.{name}" for name in names.split())
        return dict(zip(keys, tensor.split(rows(model)), strict=True))

    return Packing(f"mixer.{stored}", shape, parts)


def _mlp(ours: str, theirs: str) -> dict[str, str]:
    return {f"{ours}.linear_fc1": f"{theirs}.up_proj", f"{ours}.linear_fc2": f"{theirs}.down_proj"}


NEMOTRON_H = Family(
    "nemotron_h",
    "NemotronHForCausalLM",
    rules=(
        same(
            hidden_size="hidden_size",
            intermediate_size="ffn_hidden_size",
            num_attention_heads="num_attention_heads",
            max_position_embeddings="max_position_embeddings",
            attention_dropout="attention_dropout",
            hidden_dropout="hidden_dropout",
            mamba_num_heads="mamba_num_heads",
            mamba_head_dim="mamba_head_dim",
            ssm_state_size="mamba_state_dim",
            n_groups="mamba_num_groups",
        ),
        HEADS,
        _LAYERS,
        opposite("tie_word_embeddings", "untie_embeddings_and_output_weights"),
        only(mlp_hidden_act="relu2", mamba_hidden_act="silu", layer_norm_epsilon=NORM_EPSILON),
        only(attention_bias=False, mlp_bias=False, use_bias=False, mamba_proj_bias=False),
        only(use_conv_bias=True, conv_kernel=TAPS, sliding_window=None, residual_in_fp32=False),
        moot("expand chunk_size use_mamba_kernels mamba_ssm_cache_dtype num_logits_to_keep"),
        moot("time_step_min time_step_max time_step_floor time_step_rank rescale_prenorm_residual"),
        moot("num_nextn_predict_layers mtp_layers_block_type mtp_hybrid_override_pattern"),
        # These repeat other keys. If they differed, the tensors' shapes would not fit.
        moot("attention_head_dim num_query_groups mamba_num_groups mamba_state_dim"),
        # Its attention has no rotary positions, whatever these say.
        moot("rope_theta partial_rotary_factor rms_norm_eps norm_eps moe_shared_expert_overlap"),
        implies(normalization="RMSNorm", layernorm_epsilon=NORM_EPSILON, add_bias_linear=False),
        implies(squared_relu=True, bias_gelu_fusion=False, position_embedding_type="none"),
    ),
    base="backbone.",
    layers="layers",
    outer={"embedding.word_embeddings": "embeddings", "decoder.final_norm": "norm_f"},
    inner={
        **dict.fromkeys(("norm", "input_layernorm", "pre_mlp_layernorm"), "norm"),
        **{
            f"mixer{part}": f"mixer{part}"
            for part in ("", ".in_proj", ".conv1d", ".norm", ".out_proj")
        },
        "self_attention.linear_qkv": "mixer.q_proj mixer.k_proj mixer.v_proj",
        "self_attention.linear_proj": "mixer.o_proj",
        "mlp.router": "mixer.gate",
        **_mlp("mlp", "mixer"),
        **_mlp("mlp.experts.{}", "mixer.experts.{}"),
        **_mlp("mlp.shared_experts", "mixer.shared_experts"),
    },
    left_out="mtp.",
    packings=(
        _in_parts("in_proj.weight", "z x B C dt"),
        _in_parts("conv1d.weight", "x B C"),
        _in_parts("conv1d.bias", "x B C"),
    ),
)
