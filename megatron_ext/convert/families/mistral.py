"""Mistral, which is Llama with a sliding window, and Mixtral, which adds experts."""

from megatron_ext.convert.families.llama import gated_mlp, like_llama
from megatron_ext.convert.mapping import rules
from megatron_ext.convert.mapping.rules import only, same

MISTRAL = like_llama("mistral", "Mistral", rules.HEADS, rules.WINDOW)

MIXTRAL = like_llama(
    "mixtral",
    "Mixtral",
    rules.HEADS,
    rules.WINDOW,
    rules.ROUTER,
    same(num_local_experts="num_experts", intermediate_size="moe_ffn_hidden_size"),
    only(router_jitter_noise=0.0),
    inner={
        "mlp.router": "block_sparse_moe.gate",
        **gated_mlp("mlp.experts.{}", "block_sparse_moe.experts.{}", "w1 w3 w2"),
    },
)
