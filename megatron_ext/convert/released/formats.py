"""What a released config.json says beside the text model's architecture."""

from megatron_ext.convert.compressed.scheme import KEY
from megatron_ext.convert.mapping.rules import Values

# Multimodal models, with the family of the text model inside.
_TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
_SAME_AS = {"kimi_k2": "deepseek_v3"}
_OF_THE_WHOLE = f"dtype torch_dtype tie_word_embeddings eos_token_id {KEY}"


def text_config(config: Values) -> Values:
    kind = str(config.get("model_type"))
    if kind in _SAME_AS:
        return config | {"model_type": _SAME_AS[kind]}
    if kind not in _TEXT_TYPES or not isinstance(config.get("text_config"), dict):
        return config
    shared = {key: config[key] for key in _OF_THE_WHOLE.split() if config.get(key) is not None}
    # transformers ties the head by the whole model's word.
    tying = {key: shared[key] for key in shared.keys() & {"tie_word_embeddings"}}
    return shared | config["text_config"] | tying | {"model_type": _TEXT_TYPES[kind]}


def quantization_method(config: Values) -> object:
    section = config.get(KEY)
    return section.get("quant_method") if isinstance(section, dict) else None


def is_released_format(config: Values) -> bool:
    return quantization_method(config) in ("fp8", "mxfp4")
