"""GPT-2: learned positions, LayerNorm, GELU, and linears that are stored transposed."""

from typing import Any

from megatron_ext.convert.mapping.family import Family
from megatron_ext.convert.mapping.rules import Rule, Values, only, opposite, refusal, same


def _read_gelu(config: Any) -> Values:
    name = config.activation_function
    if name not in ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"):
        raise refusal("activation_function", name, "Megatron's GPT-2 needs a GELU")
    return {"bias_gelu_fusion": name != "gelu"}


_GELU = Rule(
    _read_gelu,
    lambda model: {"activation_function": "gelu_new" if model.bias_gelu_fusion else "gelu"},
    "activation_function",
)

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
        _GELU,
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
