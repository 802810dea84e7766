"""Adds each weight's gradient to `main_grad` inside its matrix product, as Apex's extension does.

Without that, a gradient is written in half precision, and read again to be added.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from megatron_ext.compat.on_demand import wgrad_extension
from megatron_ext.features.gpu_kernels.upgrades import Upgrade, require_close
from megatron_ext.models.head import LossHead


def accumulate(inputs: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
    if main_grad.dtype == inputs.dtype:
        main_grad.addmm_(grad_output.T, inputs)
    else:
        torch.addmm(main_grad, grad_output.T, inputs, out_dtype=main_grad.dtype, out=main_grad)


# By address. A compiled graph cannot take a `main_grad` as an input: all are views of one buffer,
# and it would add to a copy of any that is not aligned.
_weights: dict[int, Any] = {}


def expect(weights: Iterable[Any]) -> None:
    """Call it before a forward pass in which these go through `TracedLinear`."""
    for weight in weights:
        _weights[weight.data_ptr()] = weight


def forget() -> None:
    _weights.clear()


@torch.library.custom_op("megatron_ext::add_to_main_grad", mutates_args=())
def _add_to_main_grad(rows: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
    """Returns an unwritten gradient. DDP's hook needs one, and does not read it."""
    parameter = _weights[weight.data_ptr()]
    accumulate(rows, grad, parameter.main_grad)
    parameter.grad_added_to_main_grad = True
    return torch.empty_like(weight)


_add_to_main_grad.register_fake(lambda rows, grad, weight: torch.empty_like(weight))


class TracedLinear(torch.autograd.Function):
    """The same fusion, in a form that can be part of a compiled graph."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return rows @ weight.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        rows, weight = ctx.saved_tensors
        return grad @ weight, _add_to_main_grad(rows, grad, weight)


class WgradFusion(Upgrade):
    name = "gradient accumulation fusion"

    def suits(self, module: Any) -> bool:
        # The loss gives its weight a gradient of its own, which DDP would then leave out.
        if isinstance(module, LossHead):
            return False
        is_linear = isinstance(module, ColumnParallelLinear | RowParallelLinear)
        return is_linear and hasattr(module.weight, "main_grad")

    def prove(self) -> None:
        inputs, grad_output = self.draw(100, 48), self.draw(100, 80)
        main_grad = 10 * self.draw(80, 48).to(self.modules[0].weight.main_grad.dtype)
        expected = main_grad.float() + grad_output.float().T @ inputs.float()
        accumulate(inputs, grad_output, main_grad)
        require_close(main_grad, expected)

    def install(self, stack: ExitStack) -> None:
        kernels = SimpleNamespace(
            wgrad_gemm_accum_fp32=accumulate, wgrad_gemm_accum_fp16=accumulate
        )
        stack.enter_context(wgrad_extension(kernels).applied())
        for linear in self.modules:
            linear.gradient_accumulation_fusion = True
