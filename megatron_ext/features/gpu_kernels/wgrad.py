"""Adds each weight's gradient to `main_grad` inside its matrix product, as Apex's extension does.

Without that, a gradient is written in half precision, and read again to be added.
"""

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
