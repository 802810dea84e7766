"""Decoding with a recurrent layer, whose cache is one state for each row."""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.inference.decoding.slots import Slots
from megatron_ext.models.recurrent import Recurrent, State

if TYPE_CHECKING:
    from megatron_ext.inference.decoding.cache import Cache, Stepper


class CachedRecurrent(nn.Module):
    def __init__(self, layer: Recurrent, stepper: "Stepper") -> None:
        super().__init__()
        self.in_proj = layer.in_proj
        self.out_proj = layer.out_proj
        self.scan = layer.scan
        self.stepper = stepper

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor | None]:
        projected = self.in_proj(hidden)[0].transpose(0, 1)
        if slots := self.stepper.slots:
            output = self._in_slots(projected, slots)
        else:
            output = self._in_step(projected, self.stepper.cache)
        return self.out_proj(output.transpose(0, 1).contiguous())

    def _in_step(self, rows: Tensor, cache: "Cache") -> Tensor:
        if cache.length or cache.padding is None:
            output, cache.states[self] = self.scan(rows, cache.states.get(self))
            return output
        # Padding must leave no trace in a state, so each prompt is scanned without it.
        outputs, states = [], []
        for row, padding in zip(rows.split(1), cache.padding.tolist(), strict=True):
            output, state = self.scan(row[:, padding:], None)
            outputs.append(F.pad(output, (0, 0, padding, 0)))
            states.append(state)
        cache.states[self] = [torch.cat(parts) for parts in zip(*states, strict=True)]
        return torch.cat(outputs)

    def _in_slots(self, step: Tensor, slots: Slots) -> Tensor:
        """`step` is a token of each running row, and then each new prompt."""
        running, *prompts = step.split([slots.running, *(a.length for a in slots.arrivals)], dim=1)
        outputs = []
        slot = slots.running
        if slot:
            state = [stored[:slot] for stored in slots.states[self]]
            output, state = self.scan(running.transpose(0, 1), state)
            self._store(slots, slice(slot), state)
            outputs.append(output.transpose(0, 1))
        for arrival, prompt in zip(slots.arrivals, prompts, strict=True):
            output, state = self.scan(prompt, None)
            self._store(slots, slice(slot, slot + arrival.rows), state)
            outputs.append(output)
            slot += arrival.rows
        return torch.cat(outputs, dim=1)

    def _store(self, slots: Slots, places: slice, state: State) -> None:
        if self not in slots.states:
            slots.states[self] = [part.new_empty(slots.count, *part.shape[1:]) for part in state]
        for stored, part in zip(slots.states[self], state, strict=True):
            stored[places] = part
