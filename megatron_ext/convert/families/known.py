"""The list of model families that can be imported and exported."""

from megatron_ext.convert.families import deepseek, gpt2, llama, mistral, qwen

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
)
FAMILIES = {family.model_type: family for family in _ALL}
