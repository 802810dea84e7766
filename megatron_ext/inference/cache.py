"""Decoding with a key-value cache.

Upstream's static cache keeps keys unrotated, rotates them all again at every step, and knows no
padding. This one takes the place of the core attention, where keys are final.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core.transformer import TransformerLayer
from torch import Tensor, nn

from megatron_ext.features.retro.attention import ChunkedCrossAttention
from megatron_ext.features.retro.decoding import SteppedCrossAttention
from megatron_ext.inference.decode_layer import lean_forward
from megatron_ext.kernels.attention import FusedAttention
from megatron_ext.kernels.causal import causal_attention
from megatron_ext.kernels.sdpa import sdpa, without_cudnn


@dataclass
class Cache:
    capacity: int
    padding: Tensor | None = None
    """How many places at the start of each row hold no token."""
    length: int = 0
    """Lowering it forgets the later tokens."""
    layers: dict[nn.Module, list[Tensor]] = field(default_factory=dict)
    """Keys and values, as `[batch, heads, capacity, channels]`."""

    def extended(self, layer: nn.Module, *new: Tensor) -> list[Tensor]:
        if layer not in self.layers:
            self.layers[layer] = [t.new_empty(*t.shape[:2], self.capacity, t.shape[3]) for t in new]
        end = self.length + new[0].shape[2]
        for stored, tensor in zip(self.layers[layer], new, strict=True):
            stored[:, :, self.length : end] = tensor
        return [stored[:, :, :end] for stored in self.layers[layer]]

    def reorder(self, parents: Tensor) -> None:
        """Make each row continue what another held."""
        moved = (parents != torch.arange(len(parents), device=parents.device)).nonzero()[:, 0]
        for stored in (tensor for pair in self.layers.values() for tensor in pair):
            stored[moved, :, : self.length] = stored[parents[moved], :, : self.length]


class Stepper:
    """Tells a model's layers which cache the next forward pass continues."""

    cache: Cache

    @contextmanager
    def continuing(self, cache: Cache, count: int) -> Iterator[None]:
        self.cache, self._count = cache, count
        self._masks: dict[int | None, Tensor | None] = {}
        yield
        cache.length += count

    def visible(self, first: int, window: int | None, device: torch.device) -> Tensor | None:
        """Which keys from `first` on each new token sees. `None` if it sees them all."""
        cache = self.cache
        if window not in self._masks and (self._count > 1 or cache.padding is not None):
            keys = torch.arange(first, cache.length + self._count, device=device)
            distance = keys[-self._count :, None] - keys
            seen = (distance >= 0) & (distance <= (cache.capacity if window is None else window))
            if cache.padding is not None:  # Padding sees itself, so that no softmax is empty.
                seen = seen & ((keys >= cache.padding[:, None, None]) | (distance == 0))
            self._masks[window] = seen.view(-1, 1, *distance.shape)
        return self._masks.get(window)


class _CachedAttention(nn.Module):
    def __init__(self, attention: FusedAttention, stepper: Stepper) -> None:
        super().__init__()
        self.scoring, self.stepper = attention.scoring(), stepper

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        cache, scoring = self.stepper.cache, self.scoring
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        key, value = cache.extended(self, key, value)
        first = 0 if scoring.window is None else max(0, cache.length - scoring.window)
        if first:
            key, value = key[:, :, first:], value[:, :, first:]
        return self._attend(query, key, value, first).permute(2, 0, 1, 3).flatten(2)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, first: int) -> Tensor:
        cache, scoring = self.stepper.cache, self.scoring
        if cache.length == 0 and cache.padding is None:
            return causal_attention(query, key, value, scoring)
        seen = self.stepper.visible(first, scoring.window, query.device)
        if not scoring.is_fused_on(query.device):
            return causal_attention(query, key, value, scoring, None if seen is None else ~seen)
        batch, heads, count, channels = query.shape
        if count == 1:  # The heads that share keys act as queries, so the keys are read once.
            query = query.reshape(batch, key.shape[1], -1, channels)
        output = sdpa(query, key, value, seen, scale=scoring.scale)
        return output.reshape(batch, heads, count, -1)


class _ShiftedRotary(nn.Module):
    """The angles from where the cache ends. Padding shifts a whole row, which RoPE cannot see."""

    def __init__(self, rotary: Any, stepper: Stepper) -> None:
        super().__init__()
        self.rotary, self.stepper = rotary, stepper
        self.get_rotary_seq_len = rotary.get_rotary_seq_len

    def forward(self, count: int, **options: Any) -> Any:
        cache = self.stepper.cache
        table, rows = (
            self.rotary(cache.capacity, **options),
            slice(cache.length, cache.length + count),
        )
        return (table[0][rows], table[1]) if isinstance(table, tuple) else table[rows]


def _stand_in(name: str, module: nn.Module) -> type | None:
    if isinstance(module, FusedAttention):
        return _CachedAttention
    if isinstance(module, ChunkedCrossAttention):
        return SteppedCrossAttention
    return _ShiftedRotary if name == "rotary_pos_emb" else None


def _is_cached(layer: TransformerLayer) -> bool:
    """The layers of Retro's encoder are not."""
    return isinstance(layer.self_attention.core_attention, _CachedAttention)


@contextmanager
def stepping(gpt: nn.Module) -> Iterator[Stepper]:
    """Inside, each forward pass of `gpt` takes only the tokens that are new."""
    stepper = Stepper()
    with ExitStack() as swaps, without_cudnn(next(gpt.parameters()).device):
        for owner in list(gpt.modules()):
            for name, child in list(owner.named_children()):
                if stand_in := _stand_in(name, child):
                    swaps.callback(setattr, owner, name, child)
                    setattr(owner, name, stand_in(child, stepper))
        for layer in gpt.modules():
            if isinstance(layer, TransformerLayer) and _is_cached(layer):
                layer.forward = lean_forward(layer)
                swaps.callback(delattr, layer, "forward")
        yield stepper
