"""The list of model families that can be imported and exported."""

from megatron_ext.convert.families import (
    deepseek,
    gemma,
    glm,
    gpt2,
    gpt_oss,
    llama,
    mistral,
    nemotron,
    olmo,
    phi,
    qwen,
    qwen_next,
    smollm,
)

# A model that several of them can express is exported as the first.
_ALL = (
    gpt2.GPT2,
    llama.LLAMA,
    mistral.MISTRAL,
    qwen.QWEN2,
    qwen.QWEN3,
    mistral.MIXTRAL,
    qwen.QWEN3_MOE,
    deepseek.DEEPSEEK_V2,
    deepseek.DEEPSEEK_V3,
    gpt_oss.GPT_OSS,
    glm.GLM4_MOE,
    gemma.GEMMA3,
    qwen_next.QWEN3_5,
    qwen_next.QWEN3_NEXT,
    qwen_next.QWEN3_5_MOE,
    smollm.SMOLLM3,
    phi.PHI3,
    olmo.OLMO2,
    olmo.OLMOE,
    qwen.QWEN2_MOE,
    nemotron.NEMOTRON_H,
)
FAMILIES = {family.model_type: family for family in _ALL}
