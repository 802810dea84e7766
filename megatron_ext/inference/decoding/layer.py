"""A layer's forward pass for decoding, where Python's share of a step rivals the arithmetic's.

Megatron's layers pass through some 800 calls each, for features of training. This computes the
same from the same weights. Any part that it does not recognize is called as it is.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerLayer
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from torch import Tensor

from megatron_ext.inference.decoding.products import Linear
from megatron_ext.kernels.hooks import has_hooks
from megatron_ext.kernels.norms import LayerNorm, RMSNorm

Step = Callable[[Tensor], Tensor]

# A module whose config sets any of these is left to Megatron.
_UNUSUAL_ATTENTION = ("attention_output_gate", "rotary_interleaved", "qk_clip")
_UNUSUAL_MLP = (
    "activation_func_clamp_value",
    "activation_func_tanh_clamp_scale",
    "glu_linear_offset",
    "use_te_activation_func",
)


def _with_bias(module: Any) -> Callable[..., Tensor]:
    def run(*inputs: Any, **options: Any) -> Tensor:
        output, bias = module(*inputs, **options)
        return output if bias is None else output + bias

    return run


def _linear(module: Any, linear: Linear) -> Step:
    is_plain = type(module) in (ColumnParallelLinear, RowParallelLinear)
    if is_plain and module.tp_group.size() == 1 and not has_hooks([module]):  # Such as LoRA's.
        weight = module.weight
        bias = module.bias
        return lambda hidden: linear(hidden, weight, bias)
    return _with_bias(module)


def _norm(module: Any) -> Step:
    if type(module) not in (LayerNorm, RMSNorm) or module.zero_centered:
        return module
    shape = module.weight.shape
    weight = module.weight
    eps = module.eps
    if type(module) is RMSNorm:
        return lambda hidden: torch.rms_norm(hidden, shape, weight, eps)
    bias = module.bias
    return lambda hidden: F.layer_norm(hidden, shape, weight, bias, eps)


def _optional_norm(module: Any) -> Step | None:
    return None if isinstance(module, IdentityOp | None) else _norm(module)


def _is_usual(module: Any, kind: type, unusual: tuple[str, ...]) -> bool:
    is_set = (getattr(module.config, name) for name in unusual)
    return type(module) is kind and not any(is_set)


def _mlp(module: Any, linear: Linear) -> Step:
    if not _is_usual(module, MLP, _UNUSUAL_MLP):
        return _with_bias(module)
    config = module.config
    up = _linear(module.linear_fc1, linear)
    down = _linear(module.linear_fc2, linear)
    activation = module.activation_func
    if activation is F.gelu and config.bias_activation_fusion:  # What upstream's fusion computes.
        activation = functools.partial(F.gelu, approximate="tanh")

    def gated(hidden: Tensor) -> Tensor:
        gate, value = up(hidden).chunk(2, dim=-1)
        return down(activation(gate) * value)

    def plain(hidden: Tensor) -> Tensor:
        return down(activation(up(hidden)))

    return gated if config.gated_linear_unit else plain


@functools.lru_cache(maxsize=1)  # All layers of a step have the same angles.
def _rotation(angles: Tensor, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    cos = angles.cos() * scale
    sin = angles.sin() * scale
    sin[..., : sin.shape[-1] // 2] *= -1  # With the sign here, `_rotated` needs only a roll.
    return cos[:, None].to(dtype), sin[:, None].to(dtype)  # Heads have two dimensions here.


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width = cos.shape[-1]
    if width < heads.shape[-1]:
        return torch.cat([_rotated(heads[..., :width], cos, sin), heads[..., width:]], dim=-1)
    return torch.addcmul(heads * cos, heads.roll(width // 2, dims=-1), sin)


def _attention(module: Any, linear: Linear) -> Callable[[Tensor, Tensor | None], Tensor]:
    config = module.config
    is_usual = _is_usual(module, SelfAttention, _UNUSUAL_ATTENTION)
    if not is_usual or config.num_query_groups < module.world_size:
        run = _with_bias(module)
        return lambda hidden, angles: run(hidden, None, rotary_pos_emb=angles)
    qkv = _linear(module.linear_qkv, linear)
    out = _linear(module.linear_proj, linear)
    core = module.core_attention.forward
    scale = module._yarn_concentration_factor
    groups = module.num_query_groups_per_partition
    channels = config.kv_channels
    rotates = not (config.no_rope_freq and config.no_rope_freq[module.layer_number - 1])
    query_norm = _optional_norm(module.q_layernorm)
    key_norm = _optional_norm(module.k_layernorm)

    def attend(hidden: Tensor, angles: Tensor | None) -> Tensor:
        # Each group is its queries, a key and a value.
        heads = qkv(hidden).view(*hidden.shape[:2], groups, -1, channels)
        queries_and_key = heads[..., :-1, :]
        value = heads[..., -1, :]
        if query_norm and key_norm:
            query = query_norm(heads[..., :-2, :])
            key = key_norm(heads[..., -2:-1, :])
            queries_and_key = torch.cat([query, key], dim=-2)
        if angles is not None and rotates:
            cos, sin = _rotation(angles, scale, hidden.dtype)
            queries_and_key = _rotated(queries_and_key, cos, sin)
        query = queries_and_key[..., :-1, :].flatten(2, 3)
        key = queries_and_key[..., -1, :]
        return out(core(query, key, value))

    return attend


def decoding_forward(layer: TransformerLayer, linear: Linear) -> Callable[..., tuple[Tensor, Any]]:
    """What replaces `layer.forward` while decoding. Its core attention must take no mask."""
    # A module in that place does more than add, or is a hybrid model's missing half.
    only_adds = not isinstance(layer.mlp_bda, torch.nn.Module)
    has_two_branches = only_adds and isinstance(layer.cross_attention, IdentityOp)
    if layer.config.fp32_residual_connection or not has_two_branches:
        return layer.forward
    first_norm = _norm(layer.input_layernorm)
    second_norm = _norm(layer.pre_mlp_layernorm)
    attention = _attention(layer.self_attention, linear)
    mlp = _mlp(layer.mlp, linear)

    def forward(
        hidden_states: Tensor,
        *,
        rotary_pos_emb: Tensor | None = None,
        context: Any = None,
        **_: Any,
    ) -> tuple[Tensor, Any]:
        hidden = hidden_states + attention(first_norm(hidden_states), rotary_pos_emb)
        return hidden + mlp(second_norm(hidden)), context

    return forward
