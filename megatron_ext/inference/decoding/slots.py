"""The keys and values of rows that begin and end at different times.

A step is one flat sequence without padding: the next token of each running row, and then each new
prompt. Only attention tells them apart. Running rows fill the first slots, so that one call attends
for them all. Lengths are kept on the host, so nothing here waits for the device.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatron_ext.compat import devices
from megatron_ext.kernels.causal import Scoring, causal_attention
from megatron_ext.kernels.sdpa import sdpa

_ALIGNMENT = 16  # GPU kernels need their masks aligned.


@dataclass(frozen=True)
class Arrival:
    """A new prompt. It is computed once, and stored in a slot for each of its rows."""

    length: int
    rows: int
    most: int
    """The length that its rows may reach."""


class Slots:
    def __init__(self, count: int, device: torch.device) -> None:
        self.count = count
        self.device = device
        self.lengths: list[int] = []
        """The tokens in each slot that is taken."""
        self.layers: dict[nn.Module, list[Tensor]] = {}
        """Keys and values, as `[slot, heads, capacity, channels]`."""
        self.capacity = 0
        self.cleared = 0
        """Attention reads past a row's end, where a stray NaN would get through the mask."""

    def begin_step(self, arrivals: Sequence[Arrival]) -> list[int]:
        """Add a token to each row, then the arrivals. Gives each row's last token's index."""
        self._running = len(self.lengths)
        self._arrivals = arrivals
        self._ends = list(self.lengths)
        self._masks: dict[int | None, tuple[slice, Tensor]] = {}
        positions = list(self.lengths)
        last_places = list(range(self._running))
        self.lengths = [length + 1 for length in self.lengths]
        for arrival in arrivals:
            positions += range(arrival.length)
            last_places += [len(positions) - 1] * arrival.rows
            self.lengths += [arrival.length] * arrival.rows
        self.positions = devices.send(torch.tensor(positions), self.device)
        self._running_slots = torch.arange(self._running, device=self.device)
        self._reserve(max((arrival.most for arrival in arrivals), default=0))
        self._clear(max(self.lengths))
        return last_places

    def free(self, slot: int) -> None:
        """The last row moves into `slot`."""
        length = self.lengths.pop()
        last = len(self.lengths)
        if slot == last:
            return
        self.lengths[slot] = length
        for pair in self.layers.values():
            for stored in pair:
                stored[slot, :, :length] = stored[last, :, :length]

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        """From `[tokens, heads, channels]` to `[tokens, heads * channels]`."""
        if layer not in self.layers:
            self.layers[layer] = [self._allocate(key), self._allocate(value)]
        keys, values = self.layers[layer]
        outputs = []
        slot = start = self._running
        if self._running:
            places = self._running_slots, slice(None), self.positions[:start]
            keys[places] = key[:start]
            values[places] = value[:start]
            outputs.append(self._attend_running(query[:start], keys, values, scoring))
        for arrival in self._arrivals:
            part = slice(start, start + arrival.length)
            prompt = [tensor[None, part].transpose(1, 2) for tensor in (query, key, value)]
            keys[slot : slot + arrival.rows, :, : arrival.length] = prompt[1]
            values[slot : slot + arrival.rows, :, : arrival.length] = prompt[2]
            output = causal_attention(prompt[0], prompt[1], prompt[2], scoring)
            outputs.append(output[0].transpose(0, 1).flatten(1))
            start += arrival.length
            slot += arrival.rows
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _attend_running(
        self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
    ) -> Tensor:
        rows, _, channels = query.shape
        span, mask = self._mask(scoring.window, query.dtype)
        keys = keys[:rows, :, span]
        values = values[:rows, :, span]
        if scoring.is_fused_on(self.device):
            # The heads that share keys act as queries, so the keys are read once.
            query = query.reshape(rows, keys.shape[1], -1, channels)
            return sdpa(query, keys, values, mask, scale=scoring.scale).flatten(1)
        scoring = dataclasses.replace(scoring, window=None)  # The mask has each row's own.
        return causal_attention(query[:, :, None], keys, values, scoring, mask != 0).flatten(1)

    def _mask(self, window: int | None, dtype: torch.dtype) -> tuple[slice, Tensor]:
        """The places that some running row sees, and what each row adds to their scores."""
        if window not in self._masks:
            reach = self.capacity if window is None else window
            first = max(0, min(self._ends) - reach) // _ALIGNMENT * _ALIGNMENT
            end = _aligned(max(self._ends) + 1)
            places = torch.arange(first, end, device=self.device)
            distance = self.positions[: self._running, None, None, None] - places
            is_hidden = (distance < 0) | (distance > reach)
            mask = torch.zeros_like(distance, dtype=dtype).masked_fill_(is_hidden, -torch.inf)
            self._masks[window] = slice(first, end), mask
        return self._masks[window]

    def _allocate(self, like: Tensor) -> Tensor:
        stored = like.new_empty(self.count, like.shape[1], self.capacity, like.shape[-1])
        stored[:, :, : self.cleared] = 0
        return stored

    def _reserve(self, length: int) -> None:
        if length <= self.capacity:
            return
        self.capacity = _aligned(length)
        for pair in self.layers.values():
            for index, old in enumerate(pair):
                pair[index] = self._allocate(old)
                pair[index][:, :, : self.cleared] = old[:, :, : self.cleared]

    def _clear(self, length: int) -> None:
        """Only as far as needed: on a CPU, memory that is never touched costs nothing."""
        if length <= self.cleared:
            return
        for pair in self.layers.values():
            for stored in pair:
                stored[:, :, self.cleared : _aligned(length)] = 0
        self.cleared = _aligned(length)


def _aligned(length: int) -> int:
    return length + -length % _ALIGNMENT
