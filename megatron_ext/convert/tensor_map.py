"""Which Hugging Face tensors make up each of Megatron's weights, and how.

Megatron fuses linears that transformers keeps apart, such as the queries, keys and values. A `Link`
joins them on import and splits them on export.
"""

import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_ext.arguments.run_options import mtp_has_own_tables
from megatron_ext.convert.mapping.family import Family
from megatron_ext.convert.mapping.packing import Packings, Shape
from megatron_ext.convert.modules import Module, modules

EMBEDDING = "embedding.word_embeddings.weight"
HEAD = "lm_head.weight"

_IN_LAYER = re.compile(r"(decoder|mtp)\.layers\.(\d+)\.(?:mtp_model_layer\.)?(.+)")
_EXPERT = re.compile(r"(?<=experts\.)\d+")
_PARAMETERS = {
    "expert_bias": "e_score_correction_bias",
    "softmax_offset": "sinks",
    "gate_weight": "weight",
}
_MOST_LISTED = 12


@dataclass(frozen=True)
class Link:
    """One of Megatron's weights, and the Hugging Face tensors that hold the same numbers."""

    key: str
    names: tuple[str, ...]
    module: Module
    columns: Shape
    """The shape after the rows. It is empty for a bias or a norm."""
    transposed: bool

    @property
    def shape(self) -> Shape:
        return (sum(self.module.rows), *self.columns)

    @property
    def their_shapes(self) -> dict[str, Shape]:
        rows = self.module.rows if len(self.names) > 1 else self.shape[:1]
        shapes = [(each, *self.columns) for each in rows]
        if self.transposed:
            shapes = [shape[::-1] for shape in shapes]
        return dict(zip(self.names, shapes, strict=True))

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """Megatron's weight, given the tensors of `names`."""
        parts: Sequence[Tensor] = [each.T if self.transposed else each for each in tensors]
        if len(self.module.rows) == 1:
            return parts[0]
        if len(parts) == 1:  # GPT-2 fuses them too, but does not interleave the heads.
            parts = parts[0].split(list(self.module.rows))
        grouped = [part.unflatten(0, (self.module.groups, -1)) for part in parts]
        return torch.cat(grouped, dim=1).flatten(0, 1)

    def split(self, tensor: Tensor) -> dict[str, Tensor]:
        """The Hugging Face tensors by name, given Megatron's weight."""
        groups = self.module.groups
        grouped = tensor[: self.shape[0]].unflatten(0, (groups, -1))  # Without any padding.
        sizes = [rows // groups for rows in self.module.rows]
        parts = [part.flatten(0, 1) for part in grouped.split(sizes, dim=1)]
        if len(parts) > len(self.names):
            parts = [torch.cat(parts)]
        return {
            name: (part.T if self.transposed else part).clone(memory_format=torch.contiguous_format)
            for name, part in zip(self.names, parts, strict=True)
        }


def links(family: Family, model: Namespace, vocabulary: int, base: str) -> Iterator[Link]:
    """A link for each weight of a normalized model, the word embedding first."""
    for module in modules(model, vocabulary):
        theirs = _their_modules(family, model, module.name, base)
        is_linear = ".linear_" in module.name
        parameters = [module.weight]
        if module.bias:
            parameters.append(module.bias)
        for parameter in parameters:
            columns: Shape = ()
            if parameter == module.weight and (module.columns or module.taps):
                columns = (1, module.taps) if module.taps else (module.columns or 0,)
            yield Link(
                f"{module.name}.{parameter}",
                tuple(f"{name}.{_PARAMETERS.get(parameter, parameter)}" for name in theirs),
                module,
                columns,
                transposed=family.transposed and is_linear and bool(columns),
            )


def packings_of(family: Family, model: Namespace, plan: Sequence[Link]) -> Packings:
    planned = {name: shape for link in plan for name, shape in link.their_shapes.items()}
    return Packings(family.packings, model, planned)


def depth_tables(family: Family, model: Namespace, base: str) -> dict[str, str]:
    """The copies of shared tables that DeepSeek stores in each MTP depth, with the tables' keys."""
    if mtp_has_own_tables(model):
        return {}
    head = "output_layer.weight" if model.untie_embeddings_and_output_weights else EMBEDDING
    copies = {}
    for depth in range(model.mtp_num_layers or 0):
        for module, key in (("embedding.word_embeddings", EMBEDDING), ("output_layer", head)):
            name = _their_modules(family, model, f"mtp.layers.{depth}.{module}", base)[0]
            copies[f"{name}.weight"] = key
    return copies


def _their_modules(family: Family, model: Namespace, name: str, base: str) -> list[str]:
    """The names in transformers of one of Megatron's modules."""
    if name == "output_layer":
        return ["lm_head"]
    if name == "score":
        return [name]
    name = re.sub(r"mtp_heads\.(\d+)", r"mtp.layers.\1.output_layer", name)
    match = _IN_LAYER.fullmatch(name)
    if not match:
        return [base + family.outer[name]]
    block, index, inner = match.groups()
    layer = int(index)
    if block == "mtp":  # The depths are numbered as further layers.
        layer += model.num_layers
    experts = _EXPERT.findall(inner)
    theirs = family.inner[_EXPERT.sub("{}", inner)].split()
    return [f"{base}{family.layers}.{layer}.{each.format(*experts)}" for each in theirs]


def disagreements(
    found: Mapping[str, Shape], expected: Mapping[str, Shape], where: str
) -> list[str]:
    """What keeps the tensors that were `found` from being exactly those of the architecture."""
    kinds = {
        "lacks": [name for name in expected if name not in found],
        "has no counterpart for": [name for name in found if name not in expected],
        "has the wrong shape for": [
            f"{name} ({list(found[name])}, not {list(shape)})"
            for name, shape in expected.items()
            if found.get(name, shape) != shape
        ],
    }
    return [f"{where} {kind} {_listed(names)}." for kind, names in kinds.items() if names]


def _listed(names: list[str]) -> str:
    """A long list names each kind of tensor once, and counts its like in other layers."""
    if len(names) <= _MOST_LISTED:
        return ", ".join(names)
    kinds: dict[str, list[str]] = {}
    for name in names:
        kinds.setdefault(re.sub(r"\.\d+\.", ".", name), []).append(name)
    return ", ".join(
        first + (f" and {len(rest)} like it" if rest else "") for first, *rest in kinds.values()
    )
