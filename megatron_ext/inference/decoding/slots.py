"""The keys and values of rows that begin and end at different times.

A step is one flat sequence without padding: the next token of each running row, and then each new
prompt. Only attention tells them apart. Running rows fill the first slots, so that one call attends
for them all. Lengths are kept on the host, so nothing here waits for the device.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.compat import devices
from megatron_ext.kernels.causal import Scoring, causal_attention
from megatron_ext.kernels.sdpa import sdpa

_ALIGNMENT = 16  # GPU kernels need their masks aligned.
_FEW_QUERIES = 4


@dataclass(frozen=True)
class Arrival:
    """A new prompt. It is computed once, and stored in a slot for each of its rows."""

    length: int
    rows: int
    most: int
    """The length that its rows may reach."""
    shared: int = 0
    """How many of its first tokens are copied from the slot before, and not computed."""


class Slots:
    def __init__(self, count: int, device: torch.device) -> None:
        self.count = count
        self.device = device
        self.lengths: list[int] = []
        """The tokens in each slot that is taken."""
        self.layers: dict[nn.Module, list[Tensor]] = {}
        """Keys and values, as `[slot, heads, capacity, channels]`."""
        self.states: dict[nn.Module, list[Tensor]] = {}
        """Those of recurrent layers, as `[slot, ...]`."""
        self.capacity = 0
        self.cleared = 0
        """Taken slots are finite up to here. A stray NaN past a row's end would defeat the mask."""

    def begin_step(self, arrivals: Sequence[Arrival]) -> list[int]:
        """Add a token to each row, then the arrivals. Gives each row's last token's index."""
        self.running = len(self.lengths)
        self.arrivals = arrivals
        self._ends = list(self.lengths)
        self._masks: dict[int | None, tuple[slice, Tensor]] = {}
        positions = list(self.lengths)
        last_places = list(range(self.running))
        self.lengths = [length + 1 for length in self.lengths]
        for arrival in arrivals:
            positions += range(arrival.shared, arrival.length)
            last_places += [len(positions) - 1] * arrival.rows
            self.lengths += [arrival.length] * arrival.rows
        self.positions = devices.send(torch.tensor(positions), self.device)
        self._running_slots = torch.arange(self.running, device=self.device)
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
        for stored in itertools.chain.from_iterable(self.states.values()):
            stored[slot] = stored[last]

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        """From `[tokens, heads, channels]` to `[tokens, heads * channels]`."""
        if layer not in self.layers:
            self.layers[layer] = [self._allocate(key), self._allocate(value)]
        keys, values = self.layers[layer]
        outputs = []
        slot = start = self.running
        if self.running:
            places = self._running_slots, slice(None), self.positions[:start]
            keys[places] = key[:start]
            values[places] = value[:start]
            outputs.append(self._attend_running(query[:start], keys, values, scoring))
        for arrival in self.arrivals:
            part = slice(start, start + arrival.length - arrival.shared)
            own_keys = self._store(keys, slot, arrival, key[part])
            own_values = self._store(values, slot, arrival, value[part])
            queries = query[None, part].transpose(1, 2)
            output = causal_attention(queries, own_keys, own_values, scoring)
            outputs.append(output[0].transpose(0, 1).flatten(1))
            start = part.stop
            slot += arrival.rows
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _store(self, stored: Tensor, slot: int, arrival: Arrival, new: Tensor) -> Tensor:
        """Fill the arrival's slots. Gives what the first holds, as a batch of one."""
        own = stored[slot : slot + arrival.rows]
        if arrival.shared:
            own[:, :, : arrival.shared] = stored[slot - 1, :, : arrival.shared]
        own[:, :, arrival.shared : arrival.length] = new.transpose(0, 1)
        own[:, :, arrival.length : self.cleared] = 0
        return own[:1, :, : arrival.length]

    def _attend_running(
        self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
    ) -> Tensor:
        rows, _, channels = query.shape
        span, mask = self._mask(scoring.window, query.dtype)
        seen = slice(rows), slice(None), span
        if not scoring.is_fused_on(self.device):
            scoring = dataclasses.replace(scoring, window=None)  # The mask has each row's own.
            query = query[:, :, None]
            return causal_attention(query, keys[seen], values[seen], scoring, mask != 0).flatten(1)
        # The heads that share keys act as queries, so the keys are read once.
        query = query.reshape(rows, keys.shape[1], -1, channels)
        is_thin = query.shape[2] <= _FEW_QUERIES and query.dtype == torch.float32
        if devices.is_cuda(self.device) or not is_thin:
            return sdpa(query, keys[seen], values[seen], mask, scale=scoring.scale).flatten(1)
        scores = torch.add(mask, (keys[seen] @ query.mT).mT, alpha=scoring.scale)
        return _weighted_sums(scores.softmax(dim=3), values, span).view(rows, -1)

    def _mask(self, window: int | None, dtype: torch.dtype) -> tuple[slice, Tensor]:
        """The places that some running row sees, and what each row adds to their scores."""
        if window not in self._masks:
            reach = self.capacity if window is None else window
            first = max(0, min(self._ends) - reach) // _ALIGNMENT * _ALIGNMENT
            end = _aligned(max(self._ends) + 1)
            places = torch.arange(first, end, device=self.device)
            distance = self.positions[: self.running, None, None, None] - places
            is_hidden = (distance < 0) | (distance > reach)
            mask = torch.zeros_like(distance, dtype=dtype).masked_fill_(is_hidden, -torch.inf)
            self._masks[window] = slice(first, end), mask
        return self._masks[window]

    def _allocate(self, like: Tensor) -> Tensor:
        return like.new_empty(self.count, like.shape[1], self.capacity, like.shape[-1])

    def _reserve(self, length: int) -> None:
        if length <= self.capacity:
            return
        self.capacity = _aligned(length)
        held = slice(self.running), slice(None), slice(self.cleared)
        for pair in self.layers.values():
            for index, old in enumerate(pair):
                pair[index] = self._allocate(old)
                pair[index][held] = old[held]

    def _clear(self, length: int) -> None:
        """Only as far as needed: on a CPU, memory that is never touched costs nothing."""
        if length <= self.cleared:
            return
        for pair in self.layers.values():
            for stored in pair:
                stored[: self.running, :, self.cleared : _aligned(length)] = 0
        self.cleared = _aligned(length)


def _weighted_sums(weights: Tensor, values: Tensor, span: slice) -> Tensor:
    """`weights @ values[:rows, :, span]`. For few queries, a CPU's BLAS takes twice as long."""
    rows, heads, queries, width = weights.shape
    places = _places(rows * heads, queries, values.shape[2], span.start, span.stop)
    table = values.flatten(end_dim=2)
    return F.embedding_bag(places, table, mode="sum", per_sample_weights=weights.view(-1, width))


@functools.lru_cache(maxsize=2)  # Layers with a window, and those without.
def _places(heads: int, queries: int, capacity: int, first: int, end: int) -> Tensor:
    starts = torch.arange(heads).repeat_interleave(queries) * capacity
    return starts[:, None] + torch.arange(first, end)


def _aligned(length: int) -> int:
    return length + -length % _ALIGNMENT
