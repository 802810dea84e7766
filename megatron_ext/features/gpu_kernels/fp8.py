"""The layers' linears in FP8, with a scale for each tensor: the recipe that is called tensorwise.

Weights stay in half precision and are cast for each product, so checkpoints do not change.
"""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.fp8_utils import is_first_last_bf16_layer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor, nn

from megatron_ext.features.gpu_kernels.upgrades import Upgrade

ALIGNMENT = 16
# Rounding both factors gives about 0.04 in E4M3, and 0.06 with one in E5M2.
TOLERANCE = 0.1


@dataclass(frozen=True)
class Recipe:
    gradient_type: torch.dtype
    wgrad_in_fp8: bool

    def multiply(self, rows: Tensor, weight: Tensor) -> Tensor:
        return _Linear.apply(rows, weight, self.gradient_type, self.wgrad_in_fp8)


def _cast(tensor: Tensor, dtype: torch.dtype = torch.float8_e4m3fn) -> tuple[Tensor, Tensor]:
    """The tensor in FP8, and the scale that restores it. An overflow makes that scale infinite."""
    largest = torch.finfo(dtype).max
    scale = tensor.abs().amax().float().clamp(min=1e-12) / largest
    return (tensor.float() / scale).clamp(-largest, largest).to(dtype), scale


def _product(
    left: Tensor, left_scale: Tensor, right: Tensor, right_scale: Tensor, dtype: torch.dtype
) -> Tensor:
    """`left @ right.T`. FP8 kernels need both to be contiguous along the dimension summed over."""
    return torch._scaled_mm(
        left.contiguous(), right.contiguous().T, left_scale, right_scale, out_dtype=dtype
    )


def _aligned(rows: Tensor) -> Tensor:
    """The weight's gradient sums over tokens, so their number must be aligned too."""
    lacking = -len(rows) % ALIGNMENT
    return F.pad(rows, (0, 0, 0, lacking)) if lacking else rows


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, gradient_type: torch.dtype, wgrad_in_fp8: bool
    ) -> Tensor:
        ctx.gradient_type = gradient_type
        ctx.wgrad_in_fp8 = wgrad_in_fp8
        narrow, scale = _cast(_aligned(rows))
        ctx.save_for_backward(narrow if wgrad_in_fp8 else rows, scale, weight)
        return _product(narrow, scale, *_cast(weight), rows.dtype)[: len(rows)]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, rows_scale, weight = ctx.saved_tensors
        narrow, scale = _cast(_aligned(grad), ctx.gradient_type)
        narrow_weight, weight_scale = _cast(weight)
        grad_rows = _product(narrow, scale, narrow_weight.T, weight_scale, grad.dtype)
        if not ctx.needs_input_grad[1]:
            grad_weight = None
        elif ctx.wgrad_in_fp8:
            grad_weight = _product(narrow.T, scale, rows.T, rows_scale, grad.dtype)
        else:
            grad_weight = grad.T @ rows
        return grad_rows[: len(grad)], grad_weight, None, None


_multiply = torch.compile(Recipe.multiply, dynamic=False)


def _forward_impl(linear: Any, input: Tensor, weight: Tensor, bias: Any, **options: Any) -> Tensor:
    """In place of the product inside Megatron's linears, with the collectives that belong to it."""
    if options["sequence_parallel"]:
        input = tensor_parallel.gather_from_sequence_parallel_region(input, group=linear.tp_group)
    elif options["allreduce_dgrad"]:
        input = tensor_parallel.copy_to_tensor_model_parallel_region(input, group=linear.tp_group)
    # Outside training, lengths vary too much to compile for each.
    multiply = _multiply if linear.training else Recipe.multiply
    output = multiply(linear.fp8_recipe, input.flatten(end_dim=-2), weight)
    output = output.unflatten(0, input.shape[:-1])
    return output if bias is None else output + bias


class FP8Linears(Upgrade):
    name = "FP8"
    fallback = "train in half precision, WITHOUT FP8"
    if_unused = f"nothing runs in FP8: no layer has a linear whose sizes divide by {ALIGNMENT}."

    def __init__(self, recipe: Recipe, modules: Sequence[nn.Module], device: torch.device) -> None:
        self.recipe = recipe
        blocks = [each for each in modules if isinstance(each, TransformerBlock)]
        layers = [
            layer
            for block in blocks
            for layer in block.layers
            if not is_first_last_bf16_layer(layer.config, layer.layer_number - 1)
        ]
        super().__init__([part for layer in layers for part in layer.modules()], device)

    def suits(self, module: Any) -> bool:
        if type(module) not in (ColumnParallelLinear, RowParallelLinear) or module.is_expert:
            return False
        return all(size % ALIGNMENT == 0 for size in module.weight.shape)

    def prove(self) -> None:
        multiply = functools.partial(_multiply, self.recipe)
        self.compare(multiply, F.linear, self.draw(100, 48), self.draw(80, 48), tolerance=TOLERANCE)

    def install(self, stack: ExitStack) -> None:
        for linear in self.modules:
            linear.fp8_recipe = self.recipe
            linear._forward_impl = functools.partial(_forward_impl, linear)
