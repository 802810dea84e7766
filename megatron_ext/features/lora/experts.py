"""Adapters on routed experts, whether each has its own linears or they share grouped ones."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import MegatronModule
from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP
from torch import Tensor, nn

from megatron_ext.errors import UsageError
from megatron_ext.features.lora.adapters import Adapter, LoRASettings, Site

MLP_SPLITS: dict[str, Literal["column", "row"]] = {"fc1": "column", "fc2": "row"}


class ExpertAdapter(Adapter):
    """As in PEFT, the halves of a gated linear share one A, of twice the rank."""

    def _add_matrices(self, site: Site, settings: LoRASettings) -> None:
        *_, last = self.places
        rank = settings.rank * len(self.places)
        self._add(f"{last}_a", self._drawn(site, last, rank, settings.seed), site)
        for part, rows in self.rows.items():
            self._add(f"{part}_b", torch.zeros(rows, rank), site)

    def _add(self, name: str, value: Tensor, site: Site) -> None:
        super()._add(name, value, site)
        parameter = getattr(self, name)
        # DDP then reduces it among the ranks that hold this expert.
        parameter.allreduce = site.weight.allreduce
        parameter.sequence_parallel = False

    def down_of(self, part: str) -> Tensor:
        return super().down_of("fc1" if part == "gate" else part)

    def _matrices(self) -> tuple[Tensor, Tensor]:
        ups = [getattr(self, f"{part}_b") for part in self.places]
        return self.down_of(next(iter(self.places))), torch.cat(ups)

    def forward(self, hidden: Tensor, output: Tensor) -> Tensor:
        if self.training and self.dropout:
            # Ranks get different numbers of tokens, which would put their common RNG out of step.
            name = tensor_parallel.get_expert_parallel_rng_tracker_name()
            with tensor_parallel.get_cuda_rng_tracker().fork(name):
                hidden = F.dropout(hidden, self.dropout)
        down, up = self._matrices()
        # The dispatcher sums the ranks' outputs and their input's gradients. That leaves the
        # gradient of the matrix that each rank holds whole.
        with_summed_gradient = tensor_parallel.copy_to_tensor_model_parallel_region
        if self.tp_group.size() > 1 and self.split == "column":
            down = with_summed_gradient(down, group=self.tp_group)
        elif self.tp_group.size() > 1:
            up = with_summed_gradient(up, group=self.tp_group)
        return torch.addmm(output, F.linear(hidden, down), up.T, alpha=self.scale)


class RoutedAdapters(MegatronModule):
    """Those of one layer's experts on this rank.

    They stand beside the experts, so that all kernels give them the same names and order. The
    distributed optimizer stores its state by position.
    """

    def __init__(
        self, experts: Any, parts: Mapping[str, dict[str, int]], layer: int, settings: LoRASettings
    ) -> None:
        super().__init__(experts.config)
        if type(experts) not in (SequentialMLP, TEGroupedMLP):
            raise UsageError(f"LoRA cannot adapt experts of the class {type(experts).__name__}.")
        self.first = experts.ep_group.rank() * experts.num_local_experts
        self.parts = parts
        self.layer = layer
        self.experts: Any = nn.ModuleList(nn.Module() for _ in range(experts.num_local_experts))
        for owner, name, site in self.sites(experts):
            adapter = ExpertAdapter(site, settings)
            owner.add_module(f"lora_{name}", adapter)
            if type(experts) is SequentialMLP:
                adapter.attach(site.linear)
        if type(experts) is TEGroupedMLP:
            for name in MLP_SPLITS:
                self._attach_to_group(getattr(experts, f"linear_{name}"), name)

    def sites(self, experts: Any) -> Iterator[tuple[Any, str, Site]]:
        """Each with the module that holds its adapter, and the linear's name."""
        for index, owner in enumerate(self.experts):
            scope = f"experts.{self.first + index}"
            for name, split in MLP_SPLITS.items():
                if isinstance(experts, SequentialMLP):
                    linear = getattr(experts.local_experts[index], f"linear_{name}")
                    weight = linear.weight
                else:
                    linear = getattr(experts, f"linear_{name}")
                    weight = getattr(linear, f"weight{index}")
                shares, group = self.parts[name], experts.tp_group
                yield owner, name, Site(linear, weight, shares, split, group, self.layer, scope)

    def _attach_to_group(self, linear: Any, name: str) -> None:
        adapters = [getattr(owner, f"lora_{name}") for owner in self.experts]
        hook = linear.register_forward_hook(functools.partial(_add_to_group, adapters))
        for adapter in adapters:
            adapter.hook = hook

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: Any = None
    ) -> dict[str, Any]:
        """They are stored where the experts' own weights are, and stacked as those are."""
        stored = prefix.removesuffix("lora_routed.") + "experts.experts."
        replicas = {"dp_cp_group": parallel_state.get_expert_data_parallel_group()}
        shards = {}
        for index, owner in enumerate(self.experts):
            offset = (len(sharded_offsets), self.first + index, self.config.num_moe_experts)
            for name, adapter in owner.named_children():
                own = adapter.sharded_state_dict(
                    f"{stored}{name}.", (*sharded_offsets, offset), replicas
                )
                for key, shard in own.items():
                    shards[key.replace(stored, f"{prefix}experts.{index}.")] = shard
        return shards


def _add_to_group(adapters: list[Adapter], linear: Any, inputs: tuple, result: tuple) -> tuple:
    rows, counts = inputs
    pieces = zip(adapters, rows.split(counts), result[0].split(counts), strict=True)
    return torch.cat([adapter(hidden, output) for adapter, hidden, output in pieces]), *result[1:]
