"""Retro's layer specs: any GPT's layers, with cross-attention added to some."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from megatron.core.models.backends import BackendSpecProvider
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.attention import CrossAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_block import (
    TransformerBlock,
    TransformerBlockSubmodules,
)
from torch import Tensor, nn

from megatron_ext.features.retro.attention import (
    ChunkedCrossAttention,
    NeighborAttention,
    cross_attention_add,
)
from megatron_ext.features.retro.config import RetroConfig, changed
from megatron_ext.kernels.full_attention import FullAttention
from megatron_ext.models.layers import layer_spec


def with_retrieval(
    decoder: TransformerBlockSubmodules,
    config: RetroConfig,
    backend: BackendSpecProvider,
    rotary: Callable[[], nn.Module] | None,
) -> TransformerBlockSubmodules:
    """The first layer with cross-attention owns the encoder, and passes its output on."""
    layers, numbers = list(decoder.layer_specs), config.cross_attention_layers
    for number in numbers:
        extras = {"encoder": _encoder(config, backend), "rotary": rotary}
        attention = _cross(ChunkedCrossAttention, backend, extras if number == numbers[0] else {})
        layers[number - 1] = _with(layers[number - 1], **_around(attention, config, backend))
    return TransformerBlockSubmodules(
        layers, decoder.layer_norm if config.retro_final_norm else None
    )


def _with(layer: ModuleSpec, **parts: Any) -> ModuleSpec:
    return dataclasses.replace(layer, submodules=dataclasses.replace(layer.submodules, **parts))


def _cross(kind: type, backend: BackendSpecProvider, params: dict[str, Any]) -> ModuleSpec:
    column, row = backend.column_parallel_linear(), backend.row_parallel_linear()
    return ModuleSpec(kind, params, CrossAttentionSubmodules(column, column, FullAttention, row))


def _around(
    attention: ModuleSpec, config: RetroConfig, backend: BackendSpecProvider
) -> dict[str, Any]:
    return {
        "pre_cross_attn_layernorm": backend.layer_norm(rms_norm=config.normalization == "RMSNorm"),
        "cross_attention": attention,
        "cross_attn_bda": ModuleSpec(cross_attention_add),
    }


class _Nested(nn.Module):
    """A norm under the name that megatron-core 0.15 gives it in the encoder's first layer."""

    def __init__(self, kind: type, **arguments: Any) -> None:
        super().__init__()
        self.norm = kind(**arguments)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden)


def _encoder(decoder: RetroConfig, backend: BackendSpecProvider) -> Callable[..., TransformerBlock]:
    config = changed(
        decoder,
        num_layers=decoder.retro_encoder_num_layers,
        hidden_dropout=decoder.retro_encoder_hidden_dropout,
        attention_dropout=decoder.retro_encoder_attention_dropout,
        num_moe_experts=None,
        moe_layer_freq=1,
        no_rope_freq=None,
        recompute_granularity=None,  # The layer that owns it is recomputed with it.
        hetereogenous_dist_checkpoint=True,
    )
    causal = layer_spec(config, backend, 0)
    parts = causal.submodules
    attention = _with(parts.self_attention, core_attention=FullAttention)
    attention.params = {"attn_mask_type": AttnMaskType.no_mask}
    layer = _with(causal, self_attention=attention)
    keys = {old: new for old, new in parts.sharded_state_dict_keys_map.items() if "mlp" not in old}
    first = _with(
        layer,
        pre_mlp_layernorm=functools.partial(_Nested, parts.pre_mlp_layernorm),
        sharded_state_dict_keys_map=keys,
        **_around(_cross(NeighborAttention, backend, {}), config, backend),
    )
    layers = TransformerBlockSubmodules([first, *[layer] * (config.num_layers - 1)], None)
    return functools.partial(TransformerBlock, config, layers, post_layer_norm=False)
