"""Low-rank adapters (arXiv 2106.09685) beside a model's linears.

Each part of a fused linear has its own pair of matrices, laid out as Hugging Face's are. Only
activations of the adapter's rank pass between tensor-parallel ranks.
"""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import MegatronModule
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

TARGETS = ("q", "k", "v", "o", "fc1", "fc2")


def is_adapter_weight(name: str) -> bool:
    return ".lora_" in name


@dataclass(frozen=True)
class LoRASettings:
    rank: int
    alpha: float
    dropout: float
    targets: list[str]
    seed: int


def fused_rows(ups: Mapping[str, Tensor], rows: Mapping[str, int], groups: int) -> Tensor:
    """The parts' B matrices as one, whose rows take turns as the fused linear's do."""
    like = next(iter(ups.values()))
    blocks = (ups.get(part, like.new_zeros(size, 0)) for part, size in rows.items())
    parts = torch.block_diag(*blocks).split(list(rows.values()))
    return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)


class Adapter(MegatronModule):
    def __init__(
        self,
        linear: Any,
        shares: Mapping[str, int],
        groups: int,
        is_row: bool,
        settings: LoRASettings,
        layer: int,
    ) -> None:
        """`shares` has the relative sizes of the linear's parts, in their order."""
        super().__init__(linear.config)
        self.tp_group = linear.tp_group
        self.groups = groups
        self.is_row = is_row
        self.scale = settings.alpha / settings.rank
        self.dropout = settings.dropout
        size, columns = linear.weight.shape
        self.rows = {part: size * share // sum(shares.values()) for part, share in shares.items()}
        self.parts = [part for part in shares if part.replace("gate", "fc1") in settings.targets]
        whole = columns * (self.tp_group.size() if is_row else 1)
        for part in self.parts:
            # Drawn whole and by name, so that every layout starts from the same adapter.
            random = torch.Generator().manual_seed(
                zlib.crc32(f"{settings.seed} {layer} {part}".encode())
            )
            down = torch.empty(settings.rank, whole).uniform_(-1, 1, generator=random) / whole**0.5
            self._add(f"{part}_a", self.own_share(f"{part}_a", down), linear.weight)
            self._add(f"{part}_b", torch.zeros(self.rows[part], settings.rank), linear.weight)
        self.hook = linear.register_forward_hook(self._add_to)

    def _axis(self, name: str) -> int | None:
        """Along which tensor parallelism splits a matrix."""
        return {(True, "a"): 1, (False, "b"): 0}.get((self.is_row, name[-1]))

    def own_share(self, name: str, whole: Tensor) -> Tensor:
        axis, group = self._axis(name), self.tp_group
        return whole if axis is None else whole.chunk(group.size(), axis)[group.rank()]

    def _add(self, name: str, value: Tensor, like: Tensor) -> None:
        parameter: Any = nn.Parameter(value.to(like.device, self.config.params_dtype, copy=True))
        if (axis := self._axis(name)) is None:
            parameter.sequence_parallel = self.config.sequence_parallel
        else:
            tensor_parallel.set_tensor_model_parallel_attributes(parameter, True, axis, 1)
        self.register_parameter(name, parameter)

    def _matrices(self) -> tuple[Tensor, Tensor]:
        downs = [getattr(self, f"{part}_a") for part in self.parts]
        ups = {part: getattr(self, f"{part}_b") for part in self.parts}
        if len(self.rows) == 1:
            return downs[0], ups[self.parts[0]]
        return torch.cat(downs), fused_rows(ups, self.rows, self.groups)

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
            own_rng = self.is_row and not self.config.sequence_parallel
            with tensor_parallel.get_cuda_rng_tracker().fork() if own_rng else nullcontext():
                hidden = F.dropout(hidden, self.dropout)
        down, up = self._matrices()
        narrow = self._across_ranks(F.linear(hidden, down)).flatten(end_dim=-2)
        summed = torch.addmm(output.flatten(end_dim=-2), narrow, up.T, alpha=self.scale)
        return summed.view(output.shape)

    def _across_ranks(self, narrow: Tensor) -> Tensor:
        if self.tp_group.size() == 1:
            return narrow
        exchange = {
            (False, False): tensor_parallel.copy_to_tensor_model_parallel_region,
            (False, True): tensor_parallel.gather_from_sequence_parallel_region,
            (True, False): tensor_parallel.reduce_from_tensor_model_parallel_region,
            (True, True): tensor_parallel.reduce_scatter_to_sequence_parallel_region,
        }[self.is_row, self.config.sequence_parallel]
        return exchange(narrow, group=self.tp_group)

    @torch.no_grad()
    def merge_into(self, linear: Any) -> None:
        down, up = self._matrices()
        linear.weight.copy_(linear.weight.float() + self.scale * up.float() @ down.float())
        self.hook.remove()

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: Any = None
    ) -> dict[str, Any]:
        state = self.state_dict(keep_vars=True)
        axes = {name: axis for name in state if (axis := self._axis(name)) is not None}
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        return make_sharded_tensors_for_checkpoint(state, prefix, axes, sharded_offsets, **groups)


def linear_parts(is_gated: bool, queries_per_group: int) -> dict[str, dict[str, int]]:
    """For each linear that can be adapted, the relative sizes of its parts."""
    return {
        "qkv": {"q": queries_per_group, "k": 1, "v": 1},
        "proj": {"o": 1},
        "fc1": {"gate": 1, "fc1": 1} if is_gated else {"fc1": 1},
        "fc2": {"fc2": 1},
    }


def _linears(gpt: Any) -> Iterator[tuple[Any, Any, str]]:
    for layer in gpt.decoder.layers:
        yield from ((layer, layer.self_attention, name) for name in ("qkv", "proj"))
        if type(layer.mlp) is MLP:
            yield from ((layer, layer.mlp, name) for name in ("fc1", "fc2"))


def attach_adapters(gpt: Any, settings: LoRASettings) -> None:
    config = gpt.config
    parts = linear_parts(
        config.gated_linear_unit, config.num_attention_heads // config.num_query_groups
    )
    for layer, owner, name in _linears(gpt):
        if parts[name].keys() & set(settings.targets):
            groups = owner.num_query_groups_per_partition if name == "qkv" else 1
            linear, is_row = getattr(owner, f"linear_{name}"), name in ("proj", "fc2")
            adapter = Adapter(linear, parts[name], groups, is_row, settings, layer.layer_number)
            owner.add_module(f"lora_{name}", adapter)


def adapters_of(gpt: Any) -> Iterator[tuple[int, Adapter]]:
    """With their layers' numbers, from 0."""
    for layer, owner, name in _linears(gpt):
        if adapter := getattr(owner, f"lora_{name}", None):
            yield layer.layer_number - 1, adapter


def merge_adapters(gpt: Any) -> None:
    for _, owner, name in _linears(gpt):
        if adapter := owner._modules.pop(f"lora_{name}", None):
            adapter.merge_into(getattr(owner, f"linear_{name}"))
