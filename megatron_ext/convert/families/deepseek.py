"""DeepSeek-V2 and V3: latent attention, shared and grouped experts, and MTP depths."""

from argparse import Namespace
from typing import Any

from megatron_ext.convert.families.llama import EXPERTS, gated_mlp, like_llama
from megatron_ext.convert.mapping.rules import (
    Rule,
    Values,
    expert_layers,
    implies,
    only,
    refusal,
    same,
)


def _read_dense_first(config: Any) -> Values:
    layers = range(config.num_hidden_layers)
    return expert_layers([layer >= config.first_k_dense_replace for layer in layers])


def _write_dense_first(model: Namespace) -> Values:
    pattern = model.moe_layer_freq
    return {"first_k_dense_replace": pattern.index(1) if 1 in pattern else len(pattern)}


_DENSE_FIRST = Rule(_read_dense_first, _write_dense_first, "first_k_dense_replace")


def _read_shared_experts(config: Any) -> Values:
    width = (config.n_shared_experts or 0) * config.moe_intermediate_size
    return {"moe_shared_expert_intermediate_size": width or None}


def _write_shared_experts(model: Namespace) -> Values:
    count = (model.moe_shared_expert_intermediate_size or 0) // model.moe_ffn_hidden_size
    # transformers always builds them, so a model without any has no counterpart.
    return {"n_shared_experts": count or 1}


_SHARED_EXPERTS = Rule(_read_shared_experts, _write_shared_experts, "n_shared_experts")


def _expert_groups(best: int, with_groups: str, without_groups: str) -> Rule:
    """Routing within the best groups, where a group's score is the sum of its `best` experts'."""

    def read(config: Any) -> Values:
        method = getattr(config, "topk_method", with_groups)
        if method not in (with_groups, without_groups):
            raise refusal("topk_method", method, "that has no counterpart in Megatron")
        if method != with_groups or config.topk_group in (None, config.n_group):
            return {}
        ranked_by = config.num_experts_per_tok // config.topk_group
        if ranked_by != best:
            reason = f"Megatron would rank the groups by their best {ranked_by} experts, not {best}"
            raise refusal("topk_group", config.topk_group, reason)
        return {"moe_router_num_groups": config.n_group, "moe_router_group_topk": config.topk_group}

    return Rule(
        read,
        lambda model: {
            "topk_method": with_groups if model.moe_router_num_groups else without_groups,
            "n_group": model.moe_router_num_groups or 1,
            "topk_group": model.moe_router_group_topk or 1,
        },
        "topk_method n_group topk_group",
    )


def _read_sigmoid_scores(config: Any) -> Values:
    if bool(config.norm_topk_prob) != (config.num_experts_per_tok > 1):
        reason = "Megatron normalizes sigmoid scores exactly if a token has several experts"
        raise refusal("norm_topk_prob", config.norm_topk_prob, reason)
    return {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}


_SIGMOID_SCORES = Rule(
    _read_sigmoid_scores,
    lambda model: {"norm_topk_prob": model.moe_router_topk > 1},
    "norm_topk_prob",
)


def _read_latent_heads(config: Any) -> Values:
    if config.num_key_value_heads not in (None, config.num_attention_heads):
        reason = "latent attention has a key for each head"
        raise refusal("num_key_value_heads", config.num_key_value_heads, reason)
    return {"multi_latent_attention": True, "qk_layernorm": True}


_LATENT_HEADS = Rule(
    _read_latent_heads,
    lambda model: {"num_key_value_heads": model.num_attention_heads},
    "num_key_value_heads head_dim qk_head_dim",  # transformers derives the last two.
)
_DEPTHS = Rule(
    lambda config: {"mtp_num_layers": getattr(config, "num_nextn_predict_layers", 0) or None},
    lambda model: {"num_nextn_predict_layers": model.mtp_num_layers or 0},
    "num_nextn_predict_layers",
)

MIXTURE = (
    same(
        n_routed_experts="num_experts",
        num_experts_per_tok="moe_router_topk",
        moe_intermediate_size="moe_ffn_hidden_size",
        routed_scaling_factor="moe_router_topk_scaling_factor",
    ),
    _DENSE_FIRST,
    _SHARED_EXPERTS,
    _DEPTHS,
)
SIGMOID_ROUTER = (
    _expert_groups(2, with_groups="noaux_tc", without_groups="noaux_tc"),
    only(scoring_func="sigmoid"),
    _SIGMOID_SCORES,
)
MIXTURE_AND_DEPTHS = {
    **EXPERTS,
    **gated_mlp("mlp.shared_experts", "mlp.shared_experts"),
    # An MTP depth is stored as one more layer, with these beside the usual modules.
    "enorm": "enorm",
    "hnorm": "hnorm",
    "eh_proj": "eh_proj",
    "final_layernorm": "shared_head.norm",
    "embedding.word_embeddings": "embed_tokens",
    "output_layer": "shared_head.head",
}

_RULES = (
    same(
        q_lora_rank="q_lora_rank",
        kv_lora_rank="kv_lora_rank",
        qk_nope_head_dim="qk_head_dim",
        qk_rope_head_dim="qk_pos_emb_head_dim",
        v_head_dim="v_head_dim",
    ),
    only(attention_bias=False, mlp_bias=False, moe_layer_freq=1, rope_interleave=True),
    _LATENT_HEADS,
    *MIXTURE,
)
_LAYER = {
    "self_attention.linear_q_proj": "self_attn.q_proj",
    "self_attention.linear_q_down_proj": "self_attn.q_a_proj",
    "self_attention.q_layernorm": "self_attn.q_a_layernorm",
    "self_attention.linear_q_up_proj": "self_attn.q_b_proj",
    "self_attention.linear_kv_down_proj": "self_attn.kv_a_proj_with_mqa",
    "self_attention.kv_layernorm": "self_attn.kv_a_layernorm",
    "self_attention.linear_kv_up_proj": "self_attn.kv_b_proj",
    **MIXTURE_AND_DEPTHS,
}

DEEPSEEK_V2 = like_llama(
    "deepseek_v2",
    "DeepseekV2",
    *_RULES,
    _expert_groups(1, with_groups="group_limited_greedy", without_groups="greedy"),
    only(scoring_func="softmax", norm_topk_prob=False),
    implies(moe_router_pre_softmax=True),
    inner=_LAYER,
)

DEEPSEEK_V3 = like_llama("deepseek_v3", "DeepseekV3", *_RULES, *SIGMOID_ROUTER, inner=_LAYER)
