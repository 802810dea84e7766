"""OLMo 2 and OLMoE, whose QK norms span all heads. OLMo 2 has its norms after each branch."""

from megatron_ext.convert.families.llama import EXPERTS, like_llama
from megatron_ext.convert.mapping.rules import HEADS, ROUTER, implies, only, opposite, same

_ATTENTION = (
    HEADS,
    only(attention_bias=False, clip_qkv=None),
    implies(qk_layernorm=True, qk_norm_across_heads=True),
)

OLMO2 = like_llama(
    "olmo2",
    "Olmo2",
    *_ATTENTION,
    implies(norm_placement="after"),
    inner={
        "self_attn_bda.norm": "post_attention_layernorm",
        "mlp_bda.norm": "post_feedforward_layernorm",
    },
)

OLMOE = like_llama(
    "olmoe",
    "Olmoe",
    *_ATTENTION,
    ROUTER,
    same(num_experts="num_experts", intermediate_size="moe_ffn_hidden_size"),
    opposite("norm_topk_prob", "moe_router_pre_softmax"),
    inner=EXPERTS,
)
