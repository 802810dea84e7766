"""What a run's arguments say about its model: the function it computes, and the weights it has."""

import copy
import functools
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megatron.core.transformer.utils import is_layer_window_attention

from megatron_ext.arguments.options import mtp_has_own_tables
from megatron_ext.arguments.parser import build_parser

_ALWAYS = """
    num_layers hidden_size num_attention_heads position_embedding_type normalization
    layernorm_epsilon layernorm_zero_centered_gamma swiglu squared_relu quick_geglu add_bias_linear
    add_qkv_bias untie_embeddings_and_output_weights qk_layernorm qk_l2_norm multi_latent_attention
    window_size window_attn_skip_freq softmax_type softmax_scale attn_logit_softcapping
    attention_output_gate apply_residual_connection_post_layernorm activation_func_clamp_value
    activation_func_tanh_clamp_scale glu_linear_offset use_mup experimental_attention_variant
    hybrid_layer_pattern heterogeneous_layers_config_path wide_residual_num_streams spec
    num_experts mtp_num_layers mtp_use_repeated_layer
"""
_ROTARY = """
    rotary_base rotary_percent rotary_interleaved rotary_seq_len_interpolation_factor
    use_rope_scaling no_rope_freq
"""
_YARN = """
    yarn_original_max_position_embeddings yarn_beta_fast yarn_beta_slow
    yarn_correction_range_round_to_int
"""
_LATENTS = "q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim rope_type"
_EXPERTS = """
    moe_layer_freq moe_ffn_hidden_size moe_shared_expert_intermediate_size moe_shared_expert_gate
    moe_router_topk moe_router_score_function moe_router_enable_expert_bias moe_router_num_groups
    moe_router_group_topk moe_router_topk_scaling_factor moe_latent_size moe_shortcut_connection
    moe_apply_probs_on_input moe_router_force_load_balancing moe_mlp_glu_interleave_size
    moe_router_load_balancing_type
"""
_LATENT_EPSILON = 1e-6
_YARN_DEFAULTS = dict(zip(_YARN.split(), (4096, 32.0, 1.0, True), strict=True))


@functools.cache
def _defaults() -> Namespace:
    return build_parser().parse_args([])


def with_defaults(values: dict[str, Any]) -> Namespace:
    return Namespace(**copy.deepcopy(vars(_defaults())) | values)


def normalized(args: Namespace) -> Namespace:
    """The same model, with one spelling for each thing that Megatron can say in several ways."""
    model = with_defaults(vars(args))
    layers = range(model.num_layers)
    model.normalization = model.normalization.removeprefix("Lightop")
    model.kv_channels = model.kv_channels or model.hidden_size // model.num_attention_heads
    model.add_qkv_bias = model.add_qkv_bias or model.add_bias_linear
    model.mtp_num_layers = model.mtp_num_layers or None
    if not model.group_query_attention:
        model.num_query_groups = model.num_attention_heads

    window, pattern = model.window_size, model.window_attn_skip_freq
    slides = [int(is_layer_window_attention(window, pattern, layer + 1)) for layer in layers]
    model.window_size = tuple(window) if any(slides) else None
    model.window_attn_skip_freq = slides if any(slides) and not all(slides) else None

    pattern = model.moe_layer_freq if model.num_experts else [0] * model.num_layers
    if isinstance(pattern, int):
        pattern = [int(layer % pattern == 0) for layer in layers]
    model.moe_layer_freq = pattern
    model.moe_ffn_hidden_size = model.moe_ffn_hidden_size or model.ffn_hidden_size
    model.moe_router_topk_scaling_factor = model.moe_router_topk_scaling_factor or 1.0
    if model.moe_router_load_balancing_type not in ("sinkhorn", ["sinkhorn"]):
        model.moe_router_load_balancing_type = "aux_loss"  # Only Sinkhorn has scores of its own.
    if model.moe_router_group_topk in (None, model.moe_router_num_groups):
        model.moe_router_num_groups = model.moe_router_group_topk = None

    if model.multi_latent_attention:
        model.position_embedding_type = "rope"
        model.rope_type = "rope" if model.rotary_scaling_factor == 1 else model.rope_type or "yarn"
    for dest, default in _YARN_DEFAULTS.items():
        if getattr(model, dest) is None:
            setattr(model, dest, default)
    return model


def facts(model: Namespace) -> dict[str, Any]:
    """The values that decide a normalized model's logits, without those that others make moot."""
    latent, positions = model.multi_latent_attention, model.position_embedding_type
    relevant = {
        _ALWAYS: True,
        "ffn_hidden_size": not all(model.moe_layer_freq),
        "bias_gelu_fusion": not model.swiglu,  # The fused kernel is the tanh approximation.
        "kv_channels num_query_groups": not latent,
        _ROTARY: positions in ("rope", "yarn"),
        "rope_scaling_factor": model.use_rope_scaling,
        _YARN: positions == "yarn",
        "rotary_scaling_factor mscale mscale_all_dim": positions == "yarn"
        or (latent and model.rotary_scaling_factor != 1),
        "original_max_position_embeddings": latent and model.rope_type == "yarn",
        _LATENTS: latent,
        _EXPERTS: model.num_experts,
        "moe_router_pre_softmax": model.num_experts
        and model.moe_router_score_function == "softmax",
    }
    dests = (dest for group, applies in relevant.items() if applies for dest in group.split())
    return {dest: getattr(model, dest, None) for dest in dests}


def latent_epsilon_caveats(model: Namespace) -> Iterator[str]:
    if model.multi_latent_attention and model.layernorm_epsilon != _LATENT_EPSILON:
        yield (
            f"transformers gives the latents' norms an epsilon of {_LATENT_EPSILON}, and Megatron "
            f"this model's {model.layernorm_epsilon}. --verify measures the difference."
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


def modules(model: Namespace, vocabulary: int) -> Iterator[Module]:
    """All modules of a normalized model, by the names that `keys.py` describes."""
    hidden = model.hidden_size

    def table(name: str) -> Module:
        return Module(name, (vocabulary,), hidden, is_vocabulary=True)

    yield table("embedding.word_embeddings")
    if model.position_embedding_type == "learned_absolute":
        yield Module("embedding.position_embeddings", (model.max_position_embeddings,), hidden)
    for index, has_experts in enumerate(model.moe_layer_freq):
        yield from _layer(model, f"decoder.layers.{index}", has_experts)
    yield _norm(model, "decoder.final_layernorm", hidden)
    if model.untie_embeddings_and_output_weights:
        yield table("output_layer")
    for index in range(model.mtp_num_layers or 0):
        depth = f"mtp.layers.{index}"
        for name in ("enorm", "hnorm", "final_layernorm"):
            yield _norm(model, f"{depth}.{name}", hidden)
        yield Module(f"{depth}.eh_proj", (hidden,), 2 * hidden)
        yield from _layer(model, f"{depth}.mtp_model_layer", model.moe_layer_freq[-1])
        if mtp_has_own_tables(model):
            yield table(f"{depth}.embedding.word_embeddings")
            yield table(f"mtp_heads.{index}")


def _norm(model: Namespace, name: str, size: int) -> Module:
    return Module(name, (size,), bias="bias" if model.normalization == "LayerNorm" else None)


def _layer(model: Namespace, name: str, has_experts: bool) -> Iterator[Module]:
    attention = _latent_attention if model.multi_latent_attention else _attention
    yield _norm(model, f"{name}.input_layernorm", model.hidden_size)
    yield from attention(model, f"{name}.self_attention")
    yield _norm(model, f"{name}.pre_mlp_layernorm", model.hidden_size)
    if not has_experts:
        yield from _mlp(model, f"{name}.mlp", model.ffn_hidden_size)
        return
    bias = "expert_bias" if model.moe_router_enable_expert_bias else None
    yield Module(f"{name}.mlp.router", (model.num_experts,), model.hidden_size, bias)
    for expert in range(model.num_experts):
        yield from _mlp(model, f"{name}.mlp.experts.{expert}", model.moe_ffn_hidden_size)
    shared = model.moe_shared_expert_intermediate_size
    if shared:
        yield from _mlp(model, f"{name}.mlp.shared_experts", shared)


def _mlp(model: Namespace, name: str, size: int) -> Iterator[Module]:
    hidden = model.hidden_size
    bias = "bias" if model.add_bias_linear else None
    rows = (size, size) if model.swiglu else (size,)  # The gate comes first.
    yield Module(f"{name}.linear_fc1", rows, hidden, bias)
    yield Module(f"{name}.linear_fc2", (hidden,), size, bias)


def _attention(model: Namespace, name: str) -> Iterator[Module]:
    hidden = model.hidden_size
    groups = model.num_query_groups
    queries = model.num_attention_heads * model.kv_channels
    keys = values = groups * model.kv_channels
    qkv_bias = "bias" if model.add_qkv_bias else None
    yield Module(f"{name}.linear_qkv", (queries, keys, values), hidden, qkv_bias, groups)
    if model.qk_layernorm:
        yield _norm(model, f"{name}.q_layernorm", model.kv_channels)
        yield _norm(model, f"{name}.k_layernorm", model.kv_channels)
    bias = "bias" if model.add_bias_linear else None
    yield Module(f"{name}.linear_proj", (hidden,), queries, bias)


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
