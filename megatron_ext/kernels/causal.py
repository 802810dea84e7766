"""Causal attention that never holds a sequence x sequence matrix.

Tensors are `[batch, heads, sequence, channels]`. Keys and values may have fewer heads than queries.
"""

import functools
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron_ext.compat import devices
from megatron_ext.kernels.sdpa import sdpa, without_cudnn
from megatron_ext.kernels.tiled import tiled_attention

_TILE_QUERIES = 256


@dataclass(frozen=True)
class Scoring:
    """How queries and keys become attention weights."""

    scale: float
    dropout: float = 0.0
    window: int | None = None
    """How many earlier tokens a token can see."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """One more logit for each head, which takes weight and contributes no value."""
    prefer_tiles: bool = False
    """Whether `tiled_attention` is faster here than torch's kernel."""
    length_varies: bool = False
    """Whether to avoid kernels that are built anew for each length."""

    def is_fused_on(self, device: torch.device) -> bool:
        # With dropout, torch's CPU attention silently builds the whole matrix.
        has_kernel = self.dropout == 0 or devices.is_cuda(device)
        return has_kernel and self.softcap is None and self.sinks is None


def causal_attention(
    query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, hidden: Tensor | None = None
) -> Tensor:
    """Attend from the last `query.shape[2]` positions of the keys' sequence.

    `hidden` is an optional `[batch, 1, queries, keys]` mask, true where a key must not be seen.
    """
    queries = query.shape[2]
    keys = key.shape[2]
    window = scoring.window
    if window is not None and window >= keys - 1:
        window = None  # It hides nothing.
    fused = scoring.is_fused_on(query.device)
    long_bf16 = query.dtype == torch.bfloat16 and queries >= _TILE_QUERIES
    if fused and hidden is None and scoring.prefer_tiles and long_bf16:
        return tiled_attention(query, key, value, scoring.scale, window)
    if fused and hidden is None and window is None and queries == keys:
        return _fused(query, key, value, scoring, None)

    outputs = []
    for index, tile in enumerate(query.split(_TILE_QUERIES, dim=2)):
        rows = slice(index * _TILE_QUERIES, index * _TILE_QUERIES + tile.shape[2])
        first = keys - queries + rows.start
        earliest = 0 if window is None else max(0, first - window)
        seen = slice(earliest, first + tile.shape[2])
        bias = _band(tile, seen.stop - seen.start, window)
        inputs = (tile, key[:, :, seen], value[:, :, seen], scoring, bias)
        if fused and hidden is None:
            outputs.append(_fused(*inputs))
        else:
            # Computed again in the backward pass: all tiles' weights would add up to the matrix.
            mask = None if hidden is None else hidden[:, :, rows, seen]
            outputs.append(checkpoint(_unfused, *inputs, mask, use_reentrant=False))
    return torch.cat(outputs, dim=2)


def _fused(
    query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, bias: Tensor | None
) -> Tensor:
    # Each shape that is evened out here would send torch to its unfused fallback.
    channels = value.shape[3]
    options: dict[str, Any] = {"is_causal": bias is None, "dropout": scoring.dropout}
    with without_cudnn(query.device) if scoring.length_varies else nullcontext():
        is_uneven = channels != query.shape[3]
        if is_uneven and (bias is not None or not devices.cudnn_attends(query, key, value)):
            width = max(channels, query.shape[3])
            query, key, value = (_widen(tensor, width) for tensor in (query, key, value))
        output = sdpa(query, key, value, bias, scale=scoring.scale, **options)
    return output if output.shape[3] == channels else output[..., :channels]


def _widen(tensor: Tensor, width: int) -> Tensor:
    return tensor if tensor.shape[3] == width else F.pad(tensor, (0, width - tensor.shape[3]))


def _unfused(
    query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, bias: Tensor, hidden: Tensor | None
) -> Tensor:
    batch, heads, queries, _ = query.shape
    groups, keys = key.shape[1:3]
    scores = (query * scoring.scale).reshape(batch, groups, -1, query.shape[3]) @ key.mT
    scores = scores.view(batch, heads, queries, keys).float()
    if scoring.softcap is not None:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    if hidden is not None:
        scores = scores.masked_fill(hidden, torch.finfo(scores.dtype).min)
    scores = scores + bias
    if scoring.sinks is not None:
        sinks = scoring.sinks.float().view(1, heads, 1, 1).expand(batch, -1, queries, -1)
        weights = torch.cat([scores, sinks], dim=3).softmax(dim=3)[..., :keys]
    else:
        weights = scores.softmax(dim=3)
    weights = F.dropout(weights.to(value.dtype), scoring.dropout)
    return (weights.reshape(batch, groups, -1, keys) @ value).view(batch, heads, queries, -1)


def _band(tile: Tensor, keys: int, window: int | None) -> Tensor:
    """The additive mask of a tile whose last query is its last key."""
    width = 1 << max(keys - 1, 15).bit_length()  # A power of two, so that few are cached.
    template = _band_template(width, window, tile.dtype, tile.device)
    band = template[-tile.shape[2] :, -keys:]
    # A view lets all tiles and layers share one mask, but GPU kernels need it aligned.
    return band.clone() if devices.is_cuda(tile.device) and keys % 16 else band


@functools.lru_cache(maxsize=32)
def _band_template(
    keys: int, window: int | None, dtype: torch.dtype, device: torch.device
) -> Tensor:
    with torch.inference_mode(False):
        positions = torch.arange(keys - _TILE_QUERIES, keys, device=device)
        distance = positions[:, None] - torch.arange(keys, device=device)
        outside = (distance < 0) | (distance > (keys if window is None else window))
        return torch.zeros_like(outside, dtype=dtype).masked_fill_(outside, -torch.inf)
