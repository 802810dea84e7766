"""The model families: for each, its config's rules and its modules' names."""

from dataclasses import dataclass

from megatron_ext.convert.families import rules
from megatron_ext.convert.families.rope import ROPE
from megatron_ext.convert.families.rules import Rule, implies, only, opposite, same


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    rules: tuple[Rule, ...]
    base: str
    """The prefix of all but the head. A model that was saved without its head lacks it."""
    layers: str
    outer: dict[str, str]
    """Megatron's modules outside the layers, and theirs."""
    inner: dict[str, str]
    """Likewise within a layer. Several names are the parts of one fused linear; {} is an expert."""
    transposed: bool = False
    """Its linears are `Conv1D`s."""


def _mlp(ours: str, theirs: str, names: str = "gate_proj up_proj down_proj") -> dict[str, str]:
    gate, up, down = (f"{theirs}.{name}" for name in names.split())
    return {f"{ours}.linear_fc1": f"{gate} {up}", f"{ours}.linear_fc2": down}


GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    rules=(
        same(
            n_layer="num_layers",
            n_embd="hidden_size",
            n_head="num_attention_heads",
            n_positions="max_position_embeddings",
            layer_norm_epsilon="layernorm_epsilon",
            attn_pdrop="attention_dropout",
            resid_pdrop="hidden_dropout",
        ),
        Rule(
            lambda config: {"ffn_hidden_size": config.n_inner or 4 * config.n_embd},
            lambda model: {"n_inner": model.ffn_hidden_size, "embd_pdrop": model.hidden_dropout},
            "n_inner embd_pdrop",
        ),
        rules.GELU,
        opposite("tie_word_embeddings", "untie_embeddings_and_output_weights"),
        only(
            scale_attn_weights=True,
            scale_attn_by_inverse_layer_idx=False,
            add_cross_attention=False,
        ),
    ),
    base="transformer.",
    layers="h",
    outer={
        "embedding.word_embeddings": "wte",
        "embedding.position_embeddings": "wpe",
        "decoder.final_layernorm": "ln_f",
    },
    inner={
        "input_layernorm": "ln_1",
        "self_attention.linear_qkv": "attn.c_attn",
        "self_attention.linear_proj": "attn.c_proj",
        "pre_mlp_layernorm": "ln_2",
        "mlp.linear_fc1": "mlp.c_fc",
        "mlp.linear_fc2": "mlp.c_proj",
    },
    transposed=True,
)

_LLAMA_RULES = (
    same(
        num_hidden_layers="num_layers",
        hidden_size="hidden_size",
        intermediate_size="ffn_hidden_size",
        num_attention_heads="num_attention_heads",
        max_position_embeddings="max_position_embeddings",
        rms_norm_eps="layernorm_epsilon",
        attention_dropout="attention_dropout",
    ),
    opposite("tie_word_embeddings", "untie_embeddings_and_output_weights"),
    only(hidden_act="silu"),
    implies(swiglu=True, normalization="RMSNorm", add_bias_linear=False, hidden_dropout=0.0),
    ROPE,
)
_LLAMA_LAYER = {
    "input_layernorm": "input_layernorm",
    "self_attention.linear_qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "self_attention.q_layernorm": "self_attn.q_norm",
    "self_attention.k_layernorm": "self_attn.k_norm",
    "self_attention.linear_proj": "self_attn.o_proj",
    "pre_mlp_layernorm": "post_attention_layernorm",
    **_mlp("mlp", "mlp"),
}


def _like_llama(
    model_type: str, name: str, *more: Rule, inner: dict[str, str] | None = None
) -> Family:
    return Family(
        model_type,
        f"{name}ForCausalLM",
        (*_LLAMA_RULES, *more),
        base="model.",
        layers="layers",
        outer={"embedding.word_embeddings": "embed_tokens", "decoder.final_layernorm": "norm"},
        inner=_LLAMA_LAYER | (inner or {}),
    )


_QWEN3 = (rules.HEADS, only(attention_bias=False), implies(qk_layernorm=True))
_ROUTER = same(num_experts_per_tok="moe_router_topk", router_aux_loss_coef="moe_aux_loss_coeff")
_EXPERTS = {"mlp.router": "mlp.gate", **_mlp("mlp.experts.{}", "mlp.experts.{}")}

_DEEPSEEK = (
    same(
        q_lora_rank="q_lora_rank",
        kv_lora_rank="kv_lora_rank",
        qk_nope_head_dim="qk_head_dim",
        qk_rope_head_dim="qk_pos_emb_head_dim",
        v_head_dim="v_head_dim",
        n_routed_experts="num_experts",
        num_experts_per_tok="moe_router_topk",
        moe_intermediate_size="moe_ffn_hidden_size",
        routed_scaling_factor="moe_router_topk_scaling_factor",
    ),
    only(attention_bias=False, mlp_bias=False, moe_layer_freq=1, rope_interleave=True),
    rules.LATENT_HEADS,
    rules.DENSE_FIRST,
    rules.SHARED_EXPERTS,
    rules.DEPTHS,
)
_DEEPSEEK_LAYER = {
    "self_attention.linear_q_proj": "self_attn.q_proj",
    "self_attention.linear_q_down_proj": "self_attn.q_a_proj",
    "self_attention.q_layernorm": "self_attn.q_a_layernorm",
    "self_attention.linear_q_up_proj": "self_attn.q_b_proj",
    "self_attention.linear_kv_down_proj": "self_attn.kv_a_proj_with_mqa",
    "self_attention.kv_layernorm": "self_attn.kv_a_layernorm",
    "self_attention.linear_kv_up_proj": "self_attn.kv_b_proj",
    **_EXPERTS,
    **_mlp("mlp.shared_experts", "mlp.shared_experts"),
    # An MTP depth is stored as one more layer, with these beside the usual modules.
    "enorm": "enorm",
    "hnorm": "hnorm",
    "eh_proj": "eh_proj",
    "final_layernorm": "shared_head.norm",
    "embedding.word_embeddings": "embed_tokens",
    "output_layer": "shared_head.head",
}

# A model that several of them can express is exported as the first.
_ALL = (
    GPT2,
    _like_llama("llama", "Llama", rules.HEADS, rules.BIASES),
    _like_llama("mistral", "Mistral", rules.HEADS, rules.WINDOW),
    _like_llama("qwen2", "Qwen2", rules.HEADS, rules.LAYER_WINDOWS, implies(add_qkv_bias=True)),
    _like_llama("qwen3", "Qwen3", *_QWEN3, rules.LAYER_WINDOWS),
    _like_llama(
        "mixtral",
        "Mixtral",
        rules.HEADS,
        rules.WINDOW,
        _ROUTER,
        same(num_local_experts="num_experts", intermediate_size="moe_ffn_hidden_size"),
        only(router_jitter_noise=0.0),
        inner={
            "mlp.router": "block_sparse_moe.gate",
            **_mlp("mlp.experts.{}", "block_sparse_moe.experts.{}", "w1 w3 w2"),
        },
    ),
    _like_llama(
        "qwen3_moe",
        "Qwen3Moe",
        *_QWEN3,
        rules.SWITCHED_WINDOW,
        rules.SPARSE_LAYERS,
        _ROUTER,
        same(num_experts="num_experts", moe_intermediate_size="moe_ffn_hidden_size"),
        opposite("norm_topk_prob", "moe_router_pre_softmax"),
        inner=_EXPERTS,
    ),
    _like_llama(
        "deepseek_v2",
        "DeepseekV2",
        *_DEEPSEEK,
        rules.expert_groups(1, with_groups="group_limited_greedy", without_groups="greedy"),
        only(scoring_func="softmax", norm_topk_prob=False),
        implies(moe_router_pre_softmax=True),
        inner=_DEEPSEEK_LAYER,
    ),
    _like_llama(
        "deepseek_v3",
        "DeepseekV3",
        *_DEEPSEEK,
        rules.expert_groups(2, with_groups="noaux_tc", without_groups="noaux_tc"),
        only(scoring_func="sigmoid"),
        rules.SIGMOID_SCORES,
        inner=_DEEPSEEK_LAYER,
    ),
)
FAMILIES = {family.model_type: family for family in _ALL}
