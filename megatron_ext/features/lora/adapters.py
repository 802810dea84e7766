"""A low-rank adapter (arXiv 2106.09685) beside one linear.

Each part of a fused linear has its own pair of matrices, laid out as Hugging Face's are. Only
activations of the adapter's rank pass between tensor-parallel ranks.
"""

import zlib
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import MegatronModule
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from megatron_ext.features.lora.targets import Place


@dataclass(frozen=True)
class LoRASettings:
    rank: int
    alpha: float
    dropout: float
    targets: list[str]
    seed: int


@dataclass(frozen=True)
class Site:
    """This rank's share of a linear that can be adapted."""

    linear: Any
    weight: Any
    shares: Mapping[str, int]
    """The relative sizes of its parts, in their order."""
    split: Literal["column", "row", "whole"]
    tp_group: Any
    layer: int
    scope: str = ""
    groups: int = 1
    """How often the parts take turns among its rows."""

    def place(self, part: str) -> Place:
        return Place(self.layer, self.scope, part)

    def parts_among(self, targets: list[str]) -> list[str]:
        return [part for part in self.shares if self.place(part).targets <= set(targets)]


def fused_rows(ups: Mapping[str, Tensor], rows: Mapping[str, int], groups: int) -> Tensor:
    """The parts' B matrices as one, whose rows take turns as the fused linear's do."""
    like = next(iter(ups.values()))
    blocks = (ups.get(part, like.new_zeros(size, 0)) for part, size in rows.items())
    parts = torch.block_diag(*blocks).split(list(rows.values()))
    return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)


class Adapter(MegatronModule):
    def __init__(self, site: Site, settings: LoRASettings) -> None:
        super().__init__(site.linear.config)
        self.tp_group = site.tp_group
        self.groups = site.groups
        self.split = site.split
        self.scale = settings.alpha / settings.rank
        self.dropout = settings.dropout
        size, total = len(site.weight), sum(site.shares.values())
        self.rows = {part: size * share // total for part, share in site.shares.items()}
        self.places = {part: site.place(part) for part in site.parts_among(settings.targets)}
        self._add_matrices(site, settings)

    def _add_matrices(self, site: Site, settings: LoRASettings) -> None:
        for part in self.places:
            self._add(f"{part}_a", self._drawn(site, part, settings.rank, settings.seed), site)
            self._add(f"{part}_b", torch.zeros(self.rows[part], settings.rank), site)

    def _drawn(self, site: Site, part: str, rank: int, seed: int) -> Tensor:
        """Drawn whole and by name, so that every layout starts from the same adapter."""
        name = f"{seed} {site.layer + 1} {site.scope}{part}"
        random = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        columns = site.weight.shape[1] * (self.tp_group.size() if self.split == "row" else 1)
        down = torch.empty(rank, columns).uniform_(-1, 1, generator=random) / columns**0.5
        return self.own_share(f"{part}_a", down)

    def _axis(self, name: str) -> int | None:
        """Along which tensor parallelism splits a matrix."""
        return {("row", "a"): 1, ("column", "b"): 0}.get((self.split, name[-1]))

    def own_share(self, name: str, whole: Tensor) -> Tensor:
        axis, group = self._axis(name), self.tp_group
        return whole if axis is None else whole.chunk(group.size(), axis)[group.rank()]

    def _add(self, name: str, value: Tensor, site: Site) -> None:
        value = value.to(site.weight.device, self.config.params_dtype, copy=True)
        parameter: Any = nn.Parameter(value)
        if (axis := self._axis(name)) is None:
            parameter.sequence_parallel = self.config.sequence_parallel
        else:
            tensor_parallel.set_tensor_model_parallel_attributes(parameter, True, axis, 1)
        self.register_parameter(name, parameter)

    def down_of(self, part: str) -> Tensor:
        return getattr(self, f"{part}_a")

    def _matrices(self) -> tuple[Tensor, Tensor]:
        downs = [self.down_of(part) for part in self.places]
        ups = {part: getattr(self, f"{part}_b") for part in self.places}
        if len(self.rows) == 1:
            return downs[0], next(iter(ups.values()))
        return torch.cat(downs), fused_rows(ups, self.rows, self.groups)

    def attach(self, linear: Any) -> None:
        self.hook = linear.register_forward_hook(self._add_to)

    def _add_to(self, linear: Any, inputs: tuple[Tensor, ...], result: tuple) -> tuple:
        hidden = self._normalized(linear, inputs[0])
        return self(hidden, result[0]), *result[1:]

    def _normalized(self, linear: Any, hidden: Tensor) -> Tensor:
        """Transformer Engine's linears contain the norm that comes before them."""
        if (gain := getattr(linear, "layer_norm_weight", None)) is None:
            return hidden
        config, hidden = self.config, hidden.to(gain.dtype)
        gain = gain + 1 if config.layernorm_zero_centered_gamma else gain
        if config.normalization == "RMSNorm":
            return F.rms_norm(hidden, gain.shape, gain, config.layernorm_epsilon)
        return F.layer_norm(
            hidden, gain.shape, gain, linear.layer_norm_bias, config.layernorm_epsilon
        )

    def forward(self, hidden: Tensor, output: Tensor) -> Tensor:
        if self.training and self.dropout:
            own_rng = self.split == "row" and not self.config.sequence_parallel
            with tensor_parallel.get_cuda_rng_tracker().fork() if own_rng else nullcontext():
                hidden = F.dropout(hidden, self.dropout)
        down, up = self._matrices()
        narrow = self._across_ranks(F.linear(hidden, down)).flatten(end_dim=-2)
        summed = torch.addmm(output.flatten(end_dim=-2), narrow, up.T, alpha=self.scale)
        return summed.view(output.shape)

    def _across_ranks(self, narrow: Tensor) -> Tensor:
        if self.tp_group.size() == 1 or self.split == "whole":
            return narrow
        exchange = {
            ("column", False): tensor_parallel.copy_to_tensor_model_parallel_region,
            ("column", True): tensor_parallel.gather_from_sequence_parallel_region,
            ("row", False): tensor_parallel.reduce_from_tensor_model_parallel_region,
            ("row", True): tensor_parallel.reduce_scatter_to_sequence_parallel_region,
        }[self.split, self.config.sequence_parallel]
        return exchange(narrow, group=self.tp_group)

    @torch.no_grad()
    def merge_into(self, weight: Tensor) -> None:
        from megatron_ext.convert.rounding import narrowed

        down, up = self._matrices()
        merged = weight.float() + self.scale * up.float() @ down.float()
        weight.copy_(narrowed(merged, weight.dtype, "merged"))
        self.hook.remove()

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: Any = None
    ) -> dict[str, Any]:
        state = self.state_dict(keep_vars=True)
        axes = {name: axis for name in state if (axis := self._axis(name)) is not None}
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        return make_sharded_tensors_for_checkpoint(state, prefix, axes, sharded_offsets, **groups)
