"""Which of upstream's flags define a model. Restoring, comparing and converting all go by this.

Our own options say the same on their fields. A test fails when upstream adds a model field that
is neither here nor known to be about something else.
"""

import copy
import functools
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatron.core.transformer.utils import is_layer_window_attention

from megatron_ext.arguments.options import Role
from megatron_ext.arguments.parser import build_parser


@dataclass(frozen=True)
class Group:
    applies: Callable[[Namespace], object]
    """To a normalized model. Elsewhere its other flags make these moot."""
    shape: str = ""
    meaning: str = ""
    """See `Role` for these two."""


def _rotates(model: Namespace) -> bool:
    return model.position_embedding_type in ("rope", "yarn") or model.multi_latent_attention


def _stretches_latents(model: Namespace) -> bool:
    return model.multi_latent_attention and model.rotary_scaling_factor != 1


MODEL_FLAGS = [
    Group(
        lambda _: True,
        shape="""
            num_layers hidden_size num_attention_heads normalization swiglu quick_geglu
            add_bias_linear add_qkv_bias untie_embeddings_and_output_weights qk_layernorm
            multi_latent_attention attention_output_gate experimental_attention_variant
            hybrid_layer_pattern wide_residual_num_streams enable_mhc_connections num_experts
        """,
        meaning="""
            position_embedding_type layernorm_epsilon layernorm_zero_centered_gamma squared_relu
            qk_l2_norm window_size window_attn_skip_freq softmax_type softmax_scale
            attn_logit_softcapping apply_residual_connection_post_layernorm
            activation_func_clamp_value activation_func_tanh_clamp_scale glu_linear_offset use_mup
            activation_func_tanh_clamp_scale_linear heterogeneous_layers_config_path spec
            mtp_num_layers mtp_use_repeated_layer
        """,
    ),
    Group(lambda model: not all(model.moe_layer_freq), shape="ffn_hidden_size"),
    # The fused kernel is the tanh approximation.
    Group(lambda model: not (model.swiglu or model.quick_geglu), meaning="bias_gelu_fusion"),
    Group(lambda model: not model.multi_latent_attention, shape="kv_channels num_query_groups"),
    Group(
        _rotates,
        meaning="""
            rotary_base rotary_percent rotary_interleaved rotary_seq_len_interpolation_factor
            use_rope_scaling no_rope_freq
        """,
    ),
    Group(lambda model: model.use_rope_scaling, meaning="rope_scaling_factor"),
    Group(
        lambda model: model.position_embedding_type == "yarn",
        meaning="""
            yarn_original_max_position_embeddings yarn_beta_fast yarn_beta_slow
            yarn_correction_range_round_to_int
        """,
    ),
    Group(
        lambda model: model.position_embedding_type == "yarn" or _stretches_latents(model),
        meaning="rotary_scaling_factor mscale mscale_all_dim",
    ),
    Group(
        lambda model: model.multi_latent_attention and model.rope_type == "yarn",
        meaning="original_max_position_embeddings",
    ),
    Group(
        lambda model: model.multi_latent_attention,
        shape="q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim",
        meaning="rope_type",
    ),
    Group(
        lambda model: model.num_experts,
        shape="""
            moe_layer_freq moe_ffn_hidden_size moe_shared_expert_intermediate_size
            moe_shared_expert_gate moe_router_enable_expert_bias moe_latent_size
            moe_use_norm_before_up_proj moe_shortcut_connection moe_shortcut_post_norm
            moe_num_hash_layers
        """,
        meaning="""
            moe_router_topk moe_router_score_function moe_router_num_groups moe_router_group_topk
            moe_router_topk_scaling_factor moe_apply_probs_on_input moe_router_force_load_balancing
            moe_mlp_glu_interleave_size moe_shared_expert_glu_interleave_size
            moe_router_load_balancing_type
        """,
    ),
    Group(
        lambda model: model.num_experts and model.moe_router_score_function == "softmax",
        meaning="moe_router_pre_softmax",
    ),
    Group(
        lambda model: model.use_mup,
        meaning="""
            mup_base_hidden_size mup_base_head_dim mup_embedding_mult mup_output_mult
            mup_attn_scale_power
        """,
    ),
    Group(
        lambda model: model.experimental_attention_variant,
        shape="""
            linear_attention_freq linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim
            linear_num_key_heads linear_num_value_heads dsa_indexer_mode dsa_indexer_n_heads
            dsa_indexer_head_dim dsa_indexer_topk_freq dsa_indexer_skip_topk_offset
            dsa_indexer_kpool csa_compress_ratios output_projection_groups
            output_projection_lora_rank
        """,
        meaning="""
            dsa_indexer_topk dsa_indexer_rope_interleaved dsa_indexer_rotate_activation
            dsa_indexer_scoring_relu dsa_indexer_k_norm_epsilon dsa_indexer_kpool_always_select_tail
            csa_window_size csa_compress_rotary_base csa_dense_mode attention_latent_norm_epsilon
        """,
    ),
    Group(
        lambda model: model.enable_mhc_connections,
        shape="mhc_num_residual_streams mhc_learned_output_contract",
        meaning="mhc_sinkhorn_iterations mhc_norm_eps_inside_sqrt",
    ),
    Group(
        lambda model: model.wide_residual_num_streams,
        shape="wide_residual_learned_retention",
        meaning="wide_residual_streamwise_sigmoid_init_scale wide_residual_retention_max_forget",
    ),
]
# These are restored with the model, but another value gets no note.
ALSO_RESTORED = "make_vocab_size_divisible_by moe_router_dtype"
# These are compared, but not restored: one is for benchmarks, and one is no longer followed.
NEVER_RESTORED = "moe_router_force_load_balancing apply_residual_connection_post_layernorm"

_YARN_DEFAULTS = {
    "yarn_original_max_position_embeddings": 4096,
    "yarn_beta_fast": 32.0,
    "yarn_beta_slow": 1.0,
    "yarn_correction_range_round_to_int": True,
}


def roles() -> dict[str, Role]:
    """By dest."""
    found = dict.fromkeys(ALSO_RESTORED.split(), Role.RESTORED)
    for group in MODEL_FLAGS:
        found |= dict.fromkeys(group.shape.split(), Role.SHAPE)
        found |= dict.fromkeys(group.meaning.split(), Role.MEANING)
    return found


def facts(model: Namespace) -> dict[str, Any]:
    """By dest, the values that decide a normalized model's logits."""
    groups = [group for group in MODEL_FLAGS if group.applies(model)]
    dests = [dest for group in groups for dest in f"{group.shape} {group.meaning}".split()]
    return {dest: getattr(model, dest, None) for dest in dests}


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

    window = model.window_size
    pattern = model.window_attn_skip_freq
    slides = [int(is_layer_window_attention(window, pattern, layer + 1)) for layer in layers]
    model.window_size = tuple(window) if any(slides) else None
    model.window_attn_skip_freq = slides if any(slides) and not all(slides) else None

    if isinstance(every := model.no_rope_freq, int):
        model.no_rope_freq = [int((layer + 1) % every == 0) for layer in layers]
    if isinstance(every := model.linear_attention_freq, int):
        model.linear_attention_freq = [int((layer + 1) % every != 0) for layer in layers]
    if model.experimental_attention_variant == "gated_delta_net":
        model.experimental_attention_variant = "gdn"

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
