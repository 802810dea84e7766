"""Tiny random models of every family, made and saved by transformers."""

import json

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY = 259  # Odd, as GPT-2's is.

_LLAMA = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rope_theta": 500.0,
}
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_DEEPSEEK = _LLAMA | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
    "n_routed_experts": 8,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
}
_GPT2 = {
    "n_layer": 2,
    "n_embd": 32,
    "n_head": 4,
    "n_positions": 64,
    "attn_pdrop": 0.0,
    "resid_pdrop": 0.0,
}
_QWEN3_MOE = _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA = _LLAMA | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 3.0, 9.0]}
_SHARED = {"shared_expert_intermediate_size": 8}
_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}

# Each of these is also trained, split and decoded against transformers.
NEWER_CASES = {
    "gpt-oss": (
        "gpt_oss",
        _LLAMA
        | _WINDOWS
        | {
            "head_dim": 16,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "swiglu_limit": 1.5,
            "rope_scaling": _YARN | {"truncate": False},
        },
    ),
    "glm4-mtp": (
        "glm4_moe",
        _LLAMA
        | {
            "head_dim": 16,
            "attention_bias": True,
            "use_qk_norm": True,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "routed_scaling_factor": 2.5,
        },
    ),
    "gemma3": (
        "gemma3_text",
        _LLAMA
        | _WINDOWS
        | {
            "head_dim": 16,
            "query_pre_attn_scalar": 24,
            "rope_local_base_freq": 50.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "qwen3-next": ("qwen3_next", _DELTA | _QWEN3_MOE | _SHARED),
    "qwen3.5": ("qwen3_5_text", _DELTA),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        _DELTA | _QWEN3_MOE | _SHARED | {"intermediate_size": None},
    ),
    "nemotron-h": (
        "nemotron_h",
        {key: _LLAMA[key] for key in _LLAMA if key not in ("rope_theta", "num_hidden_layers")}
        | {
            "hybrid_override_pattern": "M*-ME",
            "head_dim": 8,
            "mamba_num_heads": 4,
            "mamba_head_dim": 6,
            "n_groups": 2,
            "ssm_state_size": 5,
            "n_routed_experts": 4,
            "moe_intermediate_size": 16,
            "moe_shared_expert_intermediate_size": 8,
        },
    ),
    "smollm3": ("smollm3", _LLAMA | {"no_rope_layer_interval": 2}),
    "phi3": (
        "phi3",
        _LLAMA
        | {
            "partial_rotary_factor": 0.75,
            "sliding_window": 9,
            "max_position_embeddings": 512,
            "original_max_position_embeddings": 128,
            "rope_scaling": _LONGROPE,
        },
    ),
    "olmo2": ("olmo2", _LLAMA),
    "olmoe": ("olmoe", _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2}),
    "qwen2-moe": ("qwen2_moe", _QWEN3_MOE | _SHARED),
}

CASES = {
    **NEWER_CASES,
    "phi3-plain": ("phi3", _LLAMA | {"pad_token_id": None}),
    "gpt2": ("gpt2", _GPT2),
    "gpt2-exact-gelu": ("gpt2", _GPT2 | {"activation_function": "gelu", "n_inner": 40}),
    "llama": ("llama", _LLAMA | {"head_dim": 16}),
    "llama3-tied": (
        "llama",
        _LLAMA | {"tie_word_embeddings": True, "rope_theta": 500000.0, "rope_scaling": _LLAMA3},
    ),
    "llama-biases-linear": (
        "llama",
        _LLAMA
        | {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        },
    ),
    "mistral": ("mistral", _LLAMA | {"sliding_window": None}),
    "mistral-window": ("mistral", _LLAMA | {"sliding_window": 5}),
    "qwen2-window": (
        "qwen2",
        _LLAMA | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    ),
    "qwen3-yarn": ("qwen3", _LLAMA | {"head_dim": 16, "rope_scaling": _YARN}),
    "mixtral": ("mixtral", _LLAMA | {"num_local_experts": 4}),
    "qwen3-moe": ("qwen3_moe", _QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3-moe-mixed": ("qwen3_moe", _QWEN3_MOE | {"mlp_only_layers": [1]}),
    "deepseek-v2-lite": (
        "deepseek_v2",
        _DEEPSEEK
        | {
            "q_lora_rank": None,
            "num_experts_per_tok": 3,
            "rope_scaling": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
        },
    ),
    "deepseek-v2-groups": (
        "deepseek_v2",
        _DEEPSEEK
        | {
            "q_lora_rank": 10,
            "num_experts_per_tok": 2,
            "topk_method": "group_limited_greedy",
            "n_group": 4,
            "topk_group": 2,
            "first_k_dense_replace": 0,
        },
    ),
    "deepseek-v3-mtp": (
        "deepseek_v3",
        _DEEPSEEK
        | {
            "q_lora_rank": 10,
            "num_experts_per_tok": 4,
            "n_group": 4,
            "topk_group": 2,
            "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
        },
    ),
}


def save_model(
    case, folder, dtype=torch.float32, own_tables=False, vocabulary=VOCABULARY, **saving
):
    model_type, settings = CASES[case]
    settings = json.loads(json.dumps(settings)) | {"bos_token_id": 0, "eos_token_id": 0}
    if case in NEWER_CASES:
        settings["pad_token_id"] = None
    config = transformers.AutoConfig.for_model(model_type, vocab_size=vocabulary, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        is_gain = tensor.dim() == 1 and name.endswith("weight") and tensor.any()  # Some start at 0.
        tensor.normal_(float(is_gain), 0.05 if "correction" in name else 0.2)
    model.to(dtype).save_pretrained(folder, **saving)
    if case.endswith("mtp"):
        _add_depth(folder / "model.safetensors", own_tables)
    return folder


def _add_depth(path, own_tables):
    """transformers saves no depth, so this adds one under the names of DeepSeek's own files."""
    tensors = load_file(path)
    last = "model.layers.1."
    depth = {k.removeprefix(last): v + 0.01 for k, v in tensors.items() if k.startswith(last)}
    depth |= {f"{name}.weight": torch.rand(32) for name in ("enorm", "hnorm", "shared_head.norm")}
    depth["eh_proj.weight"] = torch.randn(32, 64)
    depth["embed_tokens.weight"] = tensors["model.embed_tokens.weight"] + 0.01 * own_tables
    depth["shared_head.head.weight"] = tensors["lm_head.weight"] + 0.01 * own_tables
    tensors |= {f"model.layers.2.{name}": tensor for name, tensor in depth.items()}
    save_file(tensors, path, metadata={"format": "pt"})


def save_tokenizer(folder):
    """One token for each byte, and one more: two fewer than the models have rows."""
    level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {piece: id_ for id_, piece in enumerate(["<eos>", *sorted(level.alphabet())])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = level(), tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    return tokenizer


def tensors_in(folder):
    """Each tensor's dtype, shape and bits."""
    return {
        name: (tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).numpy().tobytes())
        for path in folder.glob("model*.safetensors")
        for name, tensor in load_file(path).items()
    }
