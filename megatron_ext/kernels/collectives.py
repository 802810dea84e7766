"""The two primitives of sequence parallelism, each overlapping a matrix product with a collective.

With W ranks, M tokens in all, and a weight of `[N, K]`:

- `gather_matmul` takes `[M/W, K]`, and returns `[M, N]` and, if asked, the gathered `[M, K]`.
- `matmul_scatter` takes `[M, K]`, and returns this rank's `[M/W, N]` of the sum over ranks.
"""

import functools
import importlib
import socket
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.compat import devices


class Collectives(Protocol):
    def gather_matmul(
        self, shard: Tensor, weight: Tensor, keep_gathered: bool = False
    ) -> tuple[Tensor, Tensor | None]: ...

    def matmul_scatter(self, whole: Tensor, weight: Tensor) -> Tensor: ...


class Ring:
    """Passes chunks round the ranks, and multiplies each while the next is under way."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank = group.rank()
        self.size = group.size()

    def _pass_on(self, outgoing: Tensor, incoming: Tensor) -> list[dist.Work]:
        after = (self.rank + 1) % self.size
        before = (self.rank - 1) % self.size
        return dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, outgoing, group=self.group, group_peer=after),
                dist.P2POp(dist.irecv, incoming, group=self.group, group_peer=before),
            ]
        )

    def gather_matmul(
        self, shard: Tensor, weight: Tensor, keep_gathered: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        gathered = shard.new_empty(self.size, *shard.shape)
        product = shard.new_empty(self.size, len(shard), len(weight))
        gathered[self.rank] = shard
        for step in range(self.size):
            owner = (self.rank - step) % self.size
            is_last = step == self.size - 1
            transfers = [] if is_last else self._pass_on(gathered[owner], gathered[owner - 1])
            torch.mm(gathered[owner], weight.T, out=product[owner])
            for transfer in transfers:
                transfer.wait()
        return product.flatten(end_dim=1), gathered.flatten(end_dim=1) if keep_gathered else None

    def matmul_scatter(self, whole: Tensor, weight: Tensor) -> Tensor:
        # Each chunk's sum starts at the rank after its owner, and so ends at its owner.
        chunks = whole.chunk(self.size)
        total = chunks[self.rank - 1] @ weight.T
        for step in range(1, self.size):
            received = torch.empty_like(total)
            transfers = self._pass_on(total, received)
            own_part = chunks[(self.rank - 1 - step) % self.size] @ weight.T
            for transfer in transfers:
                transfer.wait()
            total = own_part.add_(received)
        return total


class SymmetricMemory:
    """PyTorch's fused operators, which copy straight between the GPUs of a node."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        importlib.import_module("torch.distributed._symmetric_memory")  # Registers the operators.
        self.group_name = group.group_name

    def gather_matmul(
        self, shard: Tensor, weight: Tensor, keep_gathered: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        gathered, (product,) = torch.ops.symm_mem.fused_all_gather_matmul(
            shard, [weight.T], 0, self.group_name, return_A=keep_gathered
        )
        return product, gathered

    def matmul_scatter(self, whole: Tensor, weight: Tensor) -> Tensor:
        operator = torch.ops.symm_mem.fused_matmul_reduce_scatter
        return operator(whole, weight.T, "sum", 0, self.group_name)


def _all_gather(value: Any, group: dist.ProcessGroup) -> list[Any]:
    values = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values


@functools.cache
def count_nodes(group: dist.ProcessGroup) -> int:
    return len(set(_all_gather(socket.gethostname(), group)))


@functools.cache
def _are_peers(group: dist.ProcessGroup) -> bool:
    """Whether each rank's GPU can reach the memory of all the others."""
    if count_nodes(group) > 1:
        return False
    own = torch.cuda.current_device()
    others = set(_all_gather(own, group)) - {own}
    # A rank that is shown only its own GPU calls it 0, as all the others then do.
    sees_them = len(others) == group.size() - 1 and max(others) < devices.gpu_count()
    reaches_them = sees_them and all(torch.cuda.can_device_access_peer(own, gpu) for gpu in others)
    return all(_all_gather(reaches_them, group))


def torch_collectives(group: dist.ProcessGroup, device: torch.device) -> Collectives:
    return SymmetricMemory(group) if devices.is_cuda(device) and _are_peers(group) else Ring(group)
