"""Stored tensors that hold several of Megatron's weights, or one in another order.

A `Packing` names each part as a view. Reading copies from the views and writing copies into them,
so one declaration serves both. Links then see only the parts.
"""

import re
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Shape = tuple[int, ...]

_HELD = 4  # Each expert has parts in this many tensors, which must not be read again for each.
_IN_LAYER = re.compile(r"((?:.*\.)?layers\.\d+\.)(.+)")


@dataclass(frozen=True)
class Packing:
    name: str
    """Of the stored tensor, within a layer."""
    shape: Callable[[Namespace], Shape]
    parts: Callable[[Tensor, Namespace], dict[str, Tensor]]
    """Views that cover it, by their names within the layer. Each may have its rows on more axes."""
    is_written: bool = True
    """If not, the family's files may have the tensor or its parts, and an export has the parts."""


@dataclass(frozen=True)
class _Stored:
    layer: str
    packing: Packing
    model: Namespace

    @property
    def name(self) -> str:
        return self.layer + self.packing.name

    def views(self, tensor: Tensor) -> dict[str, Tensor]:
        parts = self.packing.parts(tensor, self.model)
        return {self.layer + name: view for name, view in parts.items()}

    def empty(self, dtype: torch.dtype) -> Tensor:
        return torch.empty(self.packing.shape(self.model), dtype=dtype)


class Packings:
    """Those of one model, whose links want the tensors `planned`."""

    def __init__(
        self, packings: Sequence[Packing], model: Namespace, planned: Mapping[str, Shape]
    ) -> None:
        self.planned = planned
        self.homes: dict[str, _Stored] = {}
        """By a part's name."""
        self.held: dict[str, dict[str, Tensor]] = {}
        layers = {match[1] for name in planned if (match := _IN_LAYER.fullmatch(name))}
        for packing in packings:
            blank = torch.empty(packing.shape(model), device="meta")
            for stored in (_Stored(layer, packing, model) for layer in layers):
                self.homes |= dict.fromkeys(stored.views(blank).keys() & planned.keys(), stored)

    def stored_shapes(self, present: Iterable[str]) -> dict[str, Shape]:
        """What files must hold, given the names that they have."""
        names = set(present)
        self.homes = {
            part: stored
            for part, stored in self.homes.items()
            if stored.packing.is_written or stored.name in names
        }
        plain = {name: shape for name, shape in self.planned.items() if name not in self.homes}
        return plain | {each.name: each.packing.shape(each.model) for each in self.homes.values()}

    def read(self, name: str, load: Callable[[str], Tensor]) -> Tensor:
        if name not in self.homes:
            return load(name)
        stored = self.homes[name]
        if stored.name not in self.held:
            if len(self.held) == _HELD:
                del self.held[next(iter(self.held))]
            self.held[stored.name] = stored.views(load(stored.name))
        return self.held[stored.name][name].reshape(self.planned[name])

    def packed(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Each stored tensor, once all of its parts have come."""
        unfinished: dict[str, tuple[Tensor, dict[str, Tensor]]] = {}
        for name, tensor in tensors:
            stored = self.homes.get(name)
            if stored is None or not stored.packing.is_written:
                yield name, tensor
                continue
            if stored.name not in unfinished:
                whole = stored.empty(tensor.dtype)
                unfinished[stored.name] = whole, stored.views(whole)
            whole, missing = unfinished[stored.name]
            view = missing.pop(name)
            view.copy_(tensor.reshape(view.shape))
            if not missing:
                yield stored.name, unfinished.pop(stored.name)[0]
        assert not unfinished
