"""Column and row linears for sequence parallelism, with communication hidden behind the product.

They are Megatron's own layers with another forward pass, so their weights are stored as usual.
Experts, and layers outside sequence parallelism, have nothing to hide and run as Megatron's.
"""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from megatron_ext.kernels.collectives import Collectives, torch_collectives
from megatron_ext.kernels.flux import flux_collectives


def _rows(tensor: Tensor) -> Tensor:
    # The sequence comes first, so each rank's tokens are one block of rows.
    return tensor.flatten(end_dim=-2).contiguous()


def _shaped_like(rows: Tensor, like: Tensor) -> Tensor:
    return rows.view(-1, *like.shape[1:-1], rows.shape[1])


class _GatherThenMultiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, weight: Tensor, ops: Collectives, group: Any) -> Tensor:
        ctx.save_for_backward(shard, weight)
        ctx.ops = ops
        ctx.group = group
        return ops.gather_matmul(shard, weight)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        shard, weight = ctx.saved_tensors
        grad = grad.contiguous()
        grad_shard = ctx.ops.matmul_scatter(grad, weight.T)
        if not ctx.needs_input_grad[1]:
            return grad_shard, None, None, None
        # Gathered again: keeping the whole input would undo what sequence parallelism saves.
        whole = shard.new_empty(len(grad), shard.shape[1])
        dist.all_gather_into_tensor(whole, shard, group=ctx.group)
        return grad_shard, grad.T @ whole, None, None


class _MultiplyThenScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, weight: Tensor, ops: Collectives) -> Tensor:
        ctx.save_for_backward(whole, weight)
        ctx.ops = ops
        return ops.matmul_scatter(whole, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        whole, weight = ctx.saved_tensors
        trains = ctx.needs_input_grad[1]
        grad_whole, gathered = ctx.ops.gather_matmul(grad.contiguous(), weight.T, trains)
        return grad_whole, gathered.T @ whole if trains else None, None


class _Overlapped:
    flux_transposes_weight: bool | None = None
    """`None` means PyTorch's primitives, and not Flux's."""

    tp_group: dist.ProcessGroup
    sequence_parallel: bool
    is_expert: bool
    explicit_expert_comm: bool

    @property
    def overlaps(self) -> bool:
        # An overlapped shared expert gathers and scatters by itself, as experts do.
        return self.sequence_parallel and not (self.is_expert or self.explicit_expert_comm)

    def collectives(self, device: torch.device) -> Collectives:
        if self.flux_transposes_weight is None:
            return torch_collectives(self.tp_group, device)
        return flux_collectives(self.tp_group, self.flux_transposes_weight)


class OverlappedColumnLinear(_Overlapped, ColumnParallelLinear):
    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Any, **options: Any) -> Tensor:
        if not self.overlaps:
            return super()._forward_impl(input, weight, bias=bias, **options)
        ops = self.collectives(input.device)
        rows = _GatherThenMultiply.apply(_rows(input), weight, ops, self.tp_group)
        return _shaped_like(rows if bias is None else rows + bias, input)


class OverlappedRowLinear(_Overlapped, RowParallelLinear):
    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        if not self.overlaps:
            return super().forward(input_)
        rows = _MultiplyThenScatter.apply(
            _rows(input_), self.weight, self.collectives(input_.device)
        )
        output = _shaped_like(rows, input_)
        if self.skip_bias_add or self.bias is None:
            return output, self.bias
        return output + self.bias, None


def on_flux(linear: type, transpose_weight: bool) -> type:
    """Layer specs name classes, so the choice of primitives has to be part of the class."""
    return type(f"Flux{linear.__name__}", (linear,), {"flux_transposes_weight": transpose_weight})
