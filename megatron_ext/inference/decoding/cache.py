"""Decoding with a key-value cache.

Upstream's static cache keeps keys unrotated, rotates them all again at every step, and knows no
padding. This one takes the place of the core attention, where keys are final. A `Cache` holds
rows that advance in step, as beams do. `Slots` holds rows that come and go.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core.transformer import TransformerLayer
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor, nn

from megatron_ext.inference.decoding.layer import decoding_forward
from megatron_ext.inference.decoding.products import PackedLinear
from megatron_ext.inference.decoding.slots import Slots
from megatron_ext.inference.decoding.states import CachedRecurrent
from megatron_ext.kernels.attention import FusedAttention
from megatron_ext.kernels.causal import Scoring, causal_attention
from megatron_ext.kernels.sdpa import sdpa, without_cudnn
from megatron_ext.models.recurrent import Recurrent


@dataclass
class Cache:
    capacity: int
    padding: Tensor | None = None
    """How many places at the start of each row hold no token."""
    length: int = 0
    """Lowering it forgets the later tokens."""
    layers: dict[nn.Module, list[Tensor]] = field(default_factory=dict)
    """Keys and values, as `[batch, heads, capacity, channels]`."""
    states: dict[nn.Module, list[Tensor]] = field(default_factory=dict)
    """Those of recurrent layers, as `[batch, ...]`. They cannot forget."""

    def extended(self, layer: nn.Module, *new: Tensor) -> list[Tensor]:
        if layer not in self.layers:
            self.layers[layer] = [t.new_empty(*t.shape[:2], self.capacity, t.shape[3]) for t in new]
        end = self.length + new[0].shape[2]
        for stored, tensor in zip(self.layers[layer], new, strict=True):
            stored[:, :, self.length : end] = tensor
        return [stored[:, :, :end] for stored in self.layers[layer]]

    def repeated(self, times: int) -> "Cache":
        """A copy that has each row `times` times."""
        copy = Cache(self.capacity)
        for layer, pair in self.layers.items():
            held = (stored[:, :, : self.length] for stored in pair)
            copy.extended(layer, *(tensor.repeat_interleave(times, dim=0) for tensor in held))
        for layer, state in self.states.items():
            copy.states[layer] = [part.repeat_interleave(times, dim=0) for part in state]
        copy.length = self.length
        if self.padding is not None:
            copy.padding = self.padding.repeat_interleave(times)
        return copy

    def reorder(self, parents: Tensor) -> None:
        """Make each row continue what another held."""
        moved = (parents != torch.arange(len(parents), device=parents.device)).nonzero()[:, 0]
        for stored in (tensor for pair in self.layers.values() for tensor in pair):
            stored[moved, :, : self.length] = stored[parents[moved], :, : self.length]
        for layer, state in self.states.items():
            self.states[layer] = [part[parents] for part in state]


class Stepper:
    """Tells a model's layers which cache the next forward pass continues."""

    cache: Cache

    def __init__(self, device: torch.device) -> None:
        self.linear = PackedLinear(device)
        self.slots: Slots | None = None

    @contextmanager
    def filling(self, slots: Slots) -> Iterator[None]:
        self.slots = slots
        try:
            yield
        finally:
            self.slots = None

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


def can_be_cached(attention: Any) -> bool:
    """Ours can, and Transformer Engine's unless FP8 limits the number of tokens in a pass."""
    if type(attention).__name__ == "TEDotProductAttention":
        return not (attention.config.fp8 or attention.config.fp4)
    return isinstance(attention, FusedAttention)


def has_cache(layer: Any) -> bool:
    """Whether all that it needs of earlier tokens can be kept. Some of a hybrid's need nothing."""
    mixer = layer.mixer if hasattr(layer, "mixer") else layer.self_attention
    core = getattr(mixer, "core_attention", None)
    return isinstance(mixer, Recurrent | IdentityOp) or can_be_cached(core)


def _scoring(attention: Any) -> Scoring:
    if isinstance(attention, FusedAttention):
        return attention.scoring()
    before, _ = attention.window_size
    return Scoring(
        scale=attention.unfused_attention.softmax_scale,
        window=before if before >= 0 else None,
        softcap=attention.config.attn_logit_softcapping,
        sinks=attention.softmax_offset,
    )


class _CachedAttention(nn.Module):
    def __init__(self, attention: Any, stepper: Stepper) -> None:
        super().__init__()
        self.scoring = _scoring(attention)
        self.stepper = stepper

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        if slots := self.stepper.slots:
            return slots.attend(self, query[:, 0], key[:, 0], value[:, 0], self.scoring)[:, None]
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
    """The angles of the new tokens. Padding shifts a whole row, which RoPE cannot see."""

    def __init__(self, rotary: Any, stepper: Stepper) -> None:
        super().__init__()
        self.rotary = rotary
        self.stepper = stepper
        self.get_rotary_seq_len = rotary.get_rotary_seq_len

    def forward(self, count: int, **options: Any) -> Any:
        rows: Tensor | slice
        if slots := self.stepper.slots:
            table = self.rotary(slots.capacity, **options)
            rows = slots.positions
        else:
            cache = self.stepper.cache
            table = self.rotary(cache.capacity, **options)
            rows = slice(cache.length, cache.length + count)
        return (table[0][rows], table[1]) if isinstance(table, tuple) else table[rows]


@contextmanager
def stepping(gpt: Any, stand_ins: Mapping[type, type] = {}) -> Iterator[Stepper]:
    """Inside, each forward pass of `gpt` takes only the tokens that are new.

    The weights must not change until the block ends.
    """
    device = next(gpt.parameters()).device
    stepper = Stepper(device)
    cached: dict[type, type] = {}
    for module in gpt.modules():
        if isinstance(module, Recurrent):
            cached[type(module)] = CachedRecurrent
        elif can_be_cached(module):
            cached[type(module)] = _CachedAttention
    stand_ins = {**cached, **stand_ins}
    with ExitStack() as undo, without_cudnn(device):
        # Latent attention's fused RoPE takes the new tokens to be a text's first.
        undo.callback(setattr, gpt.config, "apply_rope_fusion", gpt.config.apply_rope_fusion)
        gpt.config.apply_rope_fusion = False
        for owner in list(gpt.modules()):
            for name, child in list(owner.named_children()):
                kind = _ShiftedRotary if name == "rotary_pos_emb" else stand_ins.get(type(child))
                if kind:
                    undo.callback(setattr, owner, name, child)
                    setattr(owner, name, kind(child, stepper))
        for layer in gpt.modules():
            if isinstance(layer, TransformerLayer) and _is_cached(layer):
                if "forward" in vars(layer):  # As that of a compiled layer is.
                    undo.callback(setattr, layer, "forward", layer.forward)
                else:
                    undo.callback(delattr, layer, "forward")
                layer.forward = decoding_forward(layer, stepper.linear)
        yield stepper


def _is_cached(layer: TransformerLayer) -> bool:
    """An encoder's layers are not: their attention is not causal."""
    return isinstance(getattr(layer.self_attention, "core_attention", None), _CachedAttention)
