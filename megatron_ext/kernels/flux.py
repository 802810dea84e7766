"""The primitives of `collectives.py` on ByteDance's Flux, in its 1.0 and 1.1 APIs."""

import functools
import importlib
import importlib.metadata
from typing import Any

import torch.distributed as dist
from packaging.version import Version
from torch import Tensor

from megatron_ext.errors import SharedUsageError
from megatron_ext.kernels.collectives import count_nodes

_NODES = 1


class Flux:
    def __init__(self, group: dist.ProcessGroup, transpose_weight: bool) -> None:
        self.flux = importlib.import_module("flux")
        version = getattr(self.flux, "__version__", None) or importlib.metadata.version("byte-flux")
        # 1.1 moved `transpose_weight` from AGKernel's constructor to its `forward`.
        self.is_1_0 = Version(version).release < (1, 1)
        self.group = group
        self.transpose_weight = transpose_weight
        if count_nodes(group) > 1:  # Flux has other operators for that, which are not used here.
            raise SharedUsageError(
                "--parallel-linear-impl flux needs each tensor-parallel group on one node. Lower "
                "--tensor-model-parallel-size, or use --parallel-linear-impl overlap."
            )
        self._operators: dict[tuple[Any, ...], Any] = {}
        self.flux.init_flux_shm(group)

    def _operator(self, kind: Any, *sizes: Any, **options: Any) -> Any:
        # Each holds buffers for one shape, and all layers of that shape share it.
        if (kind, sizes) not in self._operators:
            self._operators[kind, sizes] = kind(self.group, _NODES, *sizes, **options)
        return self._operators[kind, sizes]

    def _laid_out(self, weight: Tensor) -> Tensor:
        return (weight.T if self.transpose_weight else weight).contiguous()

    def gather_matmul(
        self, shard: Tensor, weight: Tensor, keep_gathered: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        tokens = len(shard) * self.group.size()
        layout = {"transpose_weight": self.transpose_weight}
        sizes = (tokens, *weight.shape, shard.dtype, shard.dtype)
        gathered = shard.new_empty(tokens, shard.shape[1]) if keep_gathered else None
        if self.is_1_0:
            kernel = self._operator(self.flux.AGKernel, *sizes, **layout)
            product = kernel.forward(shard, self._laid_out(weight))
            if gathered is not None:
                dist.all_gather_into_tensor(gathered, shard, group=self.group)
        else:
            kernel = self._operator(self.flux.AGKernel, *sizes)
            product = kernel.forward(
                shard, self._laid_out(weight), gathered_input=gathered, **layout
            )
        return product.clone(), gathered  # Flux writes its next result into the same buffer.

    def matmul_scatter(self, whole: Tensor, weight: Tensor) -> Tensor:
        sizes = (len(whole), len(weight), whole.dtype, whole.dtype)
        kernel = self._operator(self.flux.GemmRS, *sizes, transpose_weight=self.transpose_weight)
        return kernel.forward(whole, self._laid_out(weight)).clone()


@functools.lru_cache(maxsize=1)
def flux_collectives(group: dist.ProcessGroup, transpose_weight: bool) -> Flux:
    """One for all layers, since Flux's shared memory is set up once per group."""
    return Flux(group, transpose_weight)
