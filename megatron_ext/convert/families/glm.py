"""GLM-4.5 and its successors: DeepSeek-V3's experts and MTP depths, on plain attention."""

from megatron_ext.convert.families.deepseek import MIXTURE, MIXTURE_AND_DEPTHS, SIGMOID_ROUTER
from megatron_ext.convert.families.llama import like_llama
from megatron_ext.convert.mapping.rope import PARTIAL_ROPE, ROPE
from megatron_ext.convert.mapping.rules import HEADS, same

GLM4_MOE = like_llama(
    "glm4_moe",
    "Glm4Moe",
    HEADS,
    PARTIAL_ROPE,
    same(attention_bias="add_qkv_bias", use_qk_norm="qk_layernorm"),
    *MIXTURE,
    *SIGMOID_ROUTER,
    without=(ROPE,),
    inner=MIXTURE_AND_DEPTHS,
)
