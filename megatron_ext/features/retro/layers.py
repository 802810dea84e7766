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
from megatron_ext.features.retro.config import RetroConfig
from megatron_ext.features.retro.full_attention import FullAttention
from megatron_ext.models.layers import layer_spec
from megatron_ext.toolkit.configs import changed


def with_retrieval(
    decoder: TransformerBlockSubmodules,
    config: RetroConfig,
    backend: BackendSpecProvider,
    rotary: Callable[[], nn.Module] | None,
) -> TransformerBlockSubmodules:
    """The first layer with cross-attention owns the encoder, and passes its output on."""
    layers = list(decoder.layer_specs)
    numbers = config.cross_attention_layers  # They count from 1.
    for number in numbers:
        extras = {}
        if number == numbers[0]:
            extras = {"encoder": _encoder(config, backend), "rotary": rotary}
        attention = _cross_attention_spec(ChunkedCrossAttention, backend, extras)
        submodules = _cross_attention_submodules(attention, config, backend)
        layers[number - 1] = _with_submodules(layers[number - 1], **submodules)
    final_norm = decoder.layer_norm if config.retro_final_norm else None
    return TransformerBlockSubmodules(layers, final_norm)


def _with_submodules(layer: ModuleSpec, **parts: Any) -> ModuleSpec:
    return dataclasses.replace(layer, submodules=dataclasses.replace(layer.submodules, **parts))


def _cross_attention_spec(
    kind: type, backend: BackendSpecProvider, params: dict[str, Any]
) -> ModuleSpec:
    column = backend.column_parallel_linear()
    row = backend.row_parallel_linear()
    return ModuleSpec(kind, params, CrossAttentionSubmodules(column, column, FullAttention, row))


def _cross_attention_submodules(
    attention: ModuleSpec, config: RetroConfig, backend: BackendSpecProvider
) -> dict[str, Any]:
    return {
        "pre_cross_attn_layernorm": backend.layer_norm(rms_norm=config.normalization == "RMSNorm"),
        "cross_attention": attention,
        "cross_attn_bda": ModuleSpec(cross_attention_add),
    }


class _NestedNorm(nn.Module):
    """A norm under the name that megatron-core 0.15 gives it in the encoder's first layer."""

    def __init__(self, kind: type, **arguments: Any) -> None:
        super().__init__()
        self.norm = kind(**arguments)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden)


def _encoder(decoder: RetroConfig, backend: BackendSpecProvider) -> Callable[..., TransformerBlock]:
    """The neighbours' encoder: layers without a mask, of which the first also reads the chunk."""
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
    attention = _with_submodules(parts.self_attention, core_attention=FullAttention)
    attention.params = {"attn_mask_type": AttnMaskType.no_mask}
    layer = _with_submodules(causal, self_attention=attention)
    # The first layer's nested norm is stored under its own name, not the fused one.
    keys = {old: new for old, new in parts.sharded_state_dict_keys_map.items() if "mlp" not in old}
    first = _with_submodules(
        layer,
        pre_mlp_layernorm=functools.partial(_NestedNorm, parts.pre_mlp_layernorm),
        sharded_state_dict_keys_map=keys,
        **_cross_attention_submodules(
            _cross_attention_spec(NeighborAttention, backend, {}), config, backend
        ),
    )
    others = [layer] * (config.num_layers - 1)
    layers = TransformerBlockSubmodules([first, *others], None)
    return functools.partial(TransformerBlock, config, layers, post_layer_norm=False)
