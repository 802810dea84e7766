"""The weights that a model has, worked out from its arguments without building it."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass

from megatron_ext.arguments.run_options import mtp_has_own_tables
from megatron_ext.checkpoints.score_head import has_score_head
from megatron_ext.models.mamba import TAPS
from megatron_ext.rules.variants import has_gated_mlp

_LATENT_EPSILON = 1e-6


def latent_epsilon_caveats(model: Namespace) -> Iterator[str]:
    if model.multi_latent_attention and model.layernorm_epsilon != _LATENT_EPSILON:
        yield (
            f"transformers gives the latents' norms an epsilon of {_LATENT_EPSILON}, and Megatron "
            f"this model's {model.layernorm_epsilon}. A conversion's --verify measures the gap."
        )


@dataclass(frozen=True)
class Module:
    """A module with a weight. Megatron fuses some linears, whose rows then come in parts."""

    name: str
    rows: tuple[int, ...]
    columns: int | None = None
    """The width of its input, or `None` for a norm."""
    bias: str | None = None
    """The name of its bias, if it has one."""
    groups: int = 1
    """The parts take turns this many times, as queries, keys and values do in each query group."""
    is_vocabulary: bool = False
    weight: str = "weight"
    """The name of its weight."""
    taps: int | None = None
    """Of a convolution."""


def modules(model: Namespace, vocabulary: int) -> Iterator[Module]:
    """All modules of a normalized model, by the names that `keys.py` describes."""
    hidden = model.hidden_size

    def table(name: str) -> Module:
        return Module(name, (vocabulary,), hidden, is_vocabulary=True)

    yield table("embedding.word_embeddings")
    if model.position_embedding_type == "learned_absolute":
        yield Module("embedding.position_embeddings", (model.max_position_embeddings,), hidden)
    layer = _hybrid_layer if model.hybrid_layer_pattern else _layer
    for index in range(model.num_layers):
        yield from layer(model, f"decoder.layers.{index}", index)
    yield _norm(model, final_norm(model), hidden)
    if has_score_head(model):
        yield Module("score", (1,), hidden)
    elif model.untie_embeddings_and_output_weights:
        yield table("output_layer")
    for index in range(model.mtp_num_layers or 0):
        depth = f"mtp.layers.{index}"
        for name in ("enorm", "hnorm", "final_layernorm"):
            yield _norm(model, f"{depth}.{name}", hidden)
        yield Module(f"{depth}.eh_proj", (hidden,), 2 * hidden)
        yield from _layer(model, f"{depth}.mtp_model_layer", -1)
        if mtp_has_own_tables(model):
            yield table(f"{depth}.embedding.word_embeddings")
            yield table(f"mtp_heads.{index}")


def final_norm(model: Namespace) -> str:
    return "decoder.final_norm" if model.hybrid_layer_pattern else "decoder.final_layernorm"


def _norm(model: Namespace, name: str, size: int) -> Module:
    return Module(name, (size,), bias="bias" if model.normalization == "LayerNorm" else None)


def _layer(model: Namespace, name: str, index: int) -> Iterator[Module]:
    hidden = model.hidden_size
    attention = _latent_attention if model.multi_latent_attention else _attention
    if model.linear_attention_freq and model.linear_attention_freq[index]:
        attention = _delta_net
    has_input_norms = model.norm_placement != "after"
    if has_input_norms:
        yield _norm(model, f"{name}.input_layernorm", hidden)
    yield from attention(model, f"{name}.self_attention")
    if has_input_norms:
        yield _norm(model, f"{name}.pre_mlp_layernorm", hidden)
    if model.moe_layer_freq[index]:
        yield from _experts(model, f"{name}.mlp")
    else:
        yield from _mlp(model, f"{name}.mlp", model.ffn_hidden_size)
    if model.norm_placement != "before":
        yield _norm(model, f"{name}.self_attn_bda.norm", hidden)
        yield _norm(model, f"{name}.mlp_bda.norm", hidden)


def _hybrid_layer(model: Namespace, name: str, index: int) -> Iterator[Module]:
    symbol = model.hybrid_layer_pattern[index]
    if symbol == "M":
        yield _norm(model, f"{name}.norm", model.hidden_size)
        yield from _mamba(model, f"{name}.mixer")
    elif symbol == "*":
        yield _norm(model, f"{name}.input_layernorm", model.hidden_size)
        yield from _attention(model, f"{name}.self_attention")
    else:
        yield _norm(model, f"{name}.pre_mlp_layernorm", model.hidden_size)
        if symbol == "E":
            yield from _experts(model, f"{name}.mlp")
        else:
            yield from _mlp(model, f"{name}.mlp", model.ffn_hidden_size)


def mamba_rows(model: Namespace) -> dict[str, int]:
    """The parts of Mamba's input linear, which a checkpoint stores one by one."""
    heads = model.mamba_num_heads
    inner, state = heads * model.mamba_head_dim, model.mamba_num_groups * model.mamba_state_dim
    return {"z": inner, "x": inner, "B": state, "C": state, "dt": heads}


def _mamba(model: Namespace, name: str) -> Iterator[Module]:
    rows = mamba_rows(model)
    for part in rows:
        yield Module(f"{name}.in_proj", (rows[part],), model.hidden_size, weight=f"weight.{part}")
    for part in "xBC":
        weight, bias = f"weight.{part}", f"bias.{part}"
        yield Module(f"{name}.conv1d", (rows[part],), bias=bias, weight=weight, taps=TAPS)
    yield Module(name, (rows["dt"],), bias="dt_bias", weight="A_log")
    yield Module(name, (rows["dt"],), weight="D")
    yield Module(f"{name}.norm", (rows["x"],))
    yield Module(f"{name}.out_proj", (model.hidden_size,), rows["x"])


def _experts(model: Namespace, name: str) -> Iterator[Module]:
    hidden = model.hidden_size
    bias = "bias" if model.add_bias_linear else None
    router_bias = "expert_bias" if model.moe_router_enable_expert_bias else bias
    yield Module(f"{name}.router", (model.num_experts,), hidden, router_bias)
    for expert in range(model.num_experts):
        yield from _mlp(model, f"{name}.experts.{expert}", model.moe_ffn_hidden_size)
    if shared := model.moe_shared_expert_intermediate_size:
        yield from _mlp(model, f"{name}.shared_experts", shared)
        if model.moe_shared_expert_gate:
            yield Module(f"{name}.shared_experts", (1,), hidden, weight="gate_weight")


def _mlp(model: Namespace, name: str, size: int) -> Iterator[Module]:
    hidden = model.hidden_size
    bias = "bias" if model.add_bias_linear else None
    rows = (size, size) if has_gated_mlp(model) else (size,)  # The gate comes first.
    yield Module(f"{name}.linear_fc1", rows, hidden, bias)
    yield Module(f"{name}.linear_fc2", (hidden,), size, bias)


def _attention(model: Namespace, name: str) -> Iterator[Module]:
    hidden = model.hidden_size
    groups = model.num_query_groups
    queries = model.num_attention_heads * model.kv_channels
    keys = values = groups * model.kv_channels
    with_gates = queries * (2 if model.attention_output_gate else 1)
    qkv_bias = "bias" if model.add_qkv_bias else None
    yield Module(f"{name}.linear_qkv", (with_gates, keys, values), hidden, qkv_bias, groups)
    if model.qk_layernorm:
        is_wide = model.qk_norm_across_heads
        yield _norm(model, f"{name}.q_layernorm", queries if is_wide else model.kv_channels)
        yield _norm(model, f"{name}.k_layernorm", keys if is_wide else model.kv_channels)
    if model.softmax_type == "learnable":
        yield Module(
            f"{name}.core_attention", (model.num_attention_heads,), weight="softmax_offset"
        )
    bias = "bias" if model.add_bias_linear else None
    yield Module(f"{name}.linear_proj", (hidden,), queries, bias)


def delta_rows(model: Namespace) -> dict[str, int]:
    """The parts of a gated delta net's input linear, which a checkpoint stores one by one."""
    heads = model.linear_num_value_heads
    keys = model.linear_num_key_heads * model.linear_key_head_dim
    values = heads * model.linear_value_head_dim
    return {"query": keys, "key": keys, "value": values, "z": values, "beta": heads, "alpha": heads}


def _delta_net(model: Namespace, name: str) -> Iterator[Module]:
    rows = delta_rows(model)
    for part in rows:
        yield Module(f"{name}.in_proj", (rows[part],), model.hidden_size, weight=f"weight.{part}")
    for part in ("query", "key", "value"):
        taps = model.linear_conv_kernel_dim
        yield Module(f"{name}.conv1d", (rows[part],), weight=f"weight.{part}", taps=taps)
    yield Module(name, (model.linear_num_value_heads,), bias="dt_bias", weight="A_log")
    yield _norm(model, f"{name}.out_norm", model.linear_value_head_dim)
    yield Module(f"{name}.out_proj", (model.hidden_size,), rows["value"])


def _latent_attention(model: Namespace, name: str) -> Iterator[Module]:
    hidden = model.hidden_size
    heads = model.num_attention_heads
    q_rank, kv_rank = model.q_lora_rank, model.kv_lora_rank
    rotary = model.qk_pos_emb_head_dim
    queries = heads * (model.qk_head_dim + rotary)
    keys_and_values = heads * (model.qk_head_dim + model.v_head_dim)
    if q_rank:
        yield Module(f"{name}.linear_q_down_proj", (q_rank,), hidden)
        yield _norm(model, f"{name}.q_layernorm", q_rank)
        yield Module(f"{name}.linear_q_up_proj", (queries,), q_rank)
    else:
        yield Module(f"{name}.linear_q_proj", (queries,), hidden)
    yield Module(f"{name}.linear_kv_down_proj", (kv_rank + rotary,), hidden)
    yield _norm(model, f"{name}.kv_layernorm", kv_rank)
    yield Module(f"{name}.linear_kv_up_proj", (keys_and_values,), kv_rank)
    yield Module(f"{name}.linear_proj", (hidden,), heads * model.v_head_dim)
