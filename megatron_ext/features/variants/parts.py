"""The small modules, each put into a layer that Megatron has built."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.transformer import MegatronModule
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor, nn

from megatron_ext.kernels.norms import RMSNorm


class _NormedAdd(MegatronModule):
    """In the place of a bias-dropout-add, which is what sees each branch's output."""

    def __init__(self, layer: Any, add: Callable[..., Any]) -> None:
        super().__init__(layer.config)
        self.tp_group = layer.tp_group
        self.norm = RMSNorm(self.config, self.config.hidden_size, self.config.layernorm_epsilon)
        self.add = add

    def forward(self, training: bool, fused: bool) -> Callable[..., Tensor]:
        def run(output_and_bias: tuple[Tensor, Tensor | None], *residual_and_rate: Any) -> Tensor:
            output, bias = output_and_bias
            normed = self.norm(output if bias is None else output + bias)
            return self.add(training, fused)((normed, None), *residual_and_rate)

        return run


def add_output_norms(layer: Any) -> None:
    layer.self_attn_bda = _NormedAdd(layer, layer.self_attn_bda)
    layer.mlp_bda = _NormedAdd(layer, layer.mlp_bda)


def remove_input_norms(layer: Any) -> None:
    layer.input_layernorm = IdentityOp()
    layer.pre_mlp_layernorm = IdentityOp()
    # Recomputing would free the norm's output, which is now the residual itself.
    layer.recompute_input_layernorm = layer.recompute_pre_mlp_layernorm = False


class _NormAcrossHeads(RMSNorm):
    """Each rank holds the whole weight, and uses its heads' part. Megatron sums the gradients."""

    def __init__(self, attention: Any, heads: int) -> None:
        config = attention.config
        super().__init__(config, heads * config.kv_channels, config.layernorm_epsilon)
        self.group = attention.tp_group

    def forward(self, heads: Tensor) -> Tensor:
        group = self.group
        rows = heads.reshape(-1, len(self.weight) // group.size())
        if group.size() == 1:
            return self.normalize(rows).view(heads.shape)
        own = rows.float().square().sum(dim=1, keepdim=True)
        squares = tensor_parallel.reduce_from_tensor_model_parallel_region(own, group)
        squares = tensor_parallel.copy_to_tensor_model_parallel_region(squares, group)
        gain = self.weight.chunk(group.size())[group.rank()]
        normed = rows * torch.rsqrt(squares / len(self.weight) + self.eps) * gain
        return normed.to(heads.dtype).view(heads.shape)


def widen_qk_norms(attention: Any) -> None:
    attention.q_layernorm = _NormAcrossHeads(attention, attention.config.num_attention_heads)
    attention.k_layernorm = _NormAcrossHeads(attention, attention.config.num_query_groups)


def make_plain(norm: Any) -> None:
    """Its weight is then the gain itself, in our norm and in Transformer Engine's."""
    norm.zero_centered = norm.zero_centered_gamma = False
    nn.init.ones_(norm.weight)


def scale_output(embedding: Any, scale: float) -> None:
    # Gemma was trained with the scale rounded to the weights' type.
    rounded = float(torch.tensor(scale, dtype=embedding.config.params_dtype, device="cpu"))
    embedding.register_forward_hook(lambda module, inputs, output: output * rounded)


class _TwoRotaries(nn.Module):
    """Both tables of angles side by side, so that they travel wherever one would."""

    def __init__(self, full: Any, windowed: Any) -> None:
        super().__init__()
        self.full = full
        self.windowed = windowed
        self.get_rotary_seq_len = full.get_rotary_seq_len

    def forward(self, *length: Any, **options: Any) -> Tensor:
        return torch.cat([self.full(*length, **options), self.windowed(*length, **options)], dim=-1)


def add_window_rotary(gpt: Any, base: int) -> None:
    config = gpt.config
    windowed = RotaryEmbedding(
        config.kv_channels,
        gpt.rotary_percent,
        config.rotary_interleaved,
        rotary_base=base,
        use_cpu_initialization=config.use_cpu_initialization,
        cp_group=gpt.pg_collection.cp,
    )
    gpt.rotary_pos_emb = _TwoRotaries(gpt.rotary_pos_emb, windowed)
    for layer in gpt.decoder.layers:
        pattern = config.window_attn_skip_freq
        half = int(is_layer_window_attention(config.window_size, pattern, layer.layer_number))
        layer.register_forward_pre_hook(functools.partial(_own_angles, half), with_kwargs=True)


def _own_angles(half: int, layer: Any, inputs: Any, named: dict[str, Any]) -> Any:
    angles = named["rotary_pos_emb"].chunk(2, dim=-1)[half].contiguous()
    return inputs, named | {"rotary_pos_emb": angles}


def use_longrope(gpt: Any, factors: list[float], lengths: list[int], is_long: bool) -> None:
    """arXiv 2402.13753. One set of factors holds for a whole run, so that a cache stays valid."""
    rotary = gpt.rotary_pos_emb
    rotary.inv_freq = rotary.inv_freq / rotary.inv_freq.new_tensor(factors).chunk(2)[is_long]
    first, longest = lengths
    scale = math.sqrt(1 + max(0, math.log(longest / first, first)))
    for attention in gpt.modules():
        if isinstance(attention, SelfAttention):  # It multiplies the turned channels by this.
            attention._yarn_concentration_factor = scale
