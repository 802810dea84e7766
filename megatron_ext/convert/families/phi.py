"""Phi-3 and Phi-4, which store the queries, keys and values as one linear, and the MLP's inputs."""

from megatron_ext.convert.families.llama import like_llama
from megatron_ext.convert.mapping.rope import PARTIAL_ROPE, ROPE
from megatron_ext.convert.mapping.rules import HEADS, WINDOW, moot, only, same

PHI3 = like_llama(
    "phi3",
    "Phi3",
    HEADS,
    WINDOW,
    PARTIAL_ROPE,
    same(resid_pdrop="hidden_dropout"),
    only(attention_bias=False, mlp_bias=False),
    moot("embd_pdrop original_max_position_embeddings"),
    without=(ROPE,),
    inner={"self_attention.linear_qkv": "self_attn.qkv_proj", "mlp.linear_fc1": "mlp.gate_up_proj"},
)
