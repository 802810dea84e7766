"""All of a rank's experts in two grouped matrix products. Each keeps its own weights."""

from collections.abc import Iterable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.utils import ensure_params_ready
from torch import Tensor, nn

from megatron_ext.compat import devices
from megatron_ext.features.gpu_kernels.upgrades import Upgrade
from megatron_ext.kernels.hooks import has_hooks

_ALIGNMENT = 8  # Rows of 16 bytes.


class GroupedLinear(torch.autograd.Function):
    """`ends` has the row after each expert's last."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, ends: Tensor, *weights: Tensor) -> Tensor:
        # Stacked again in the backward pass. Kept, they would be a copy for each micro-batch.
        ctx.save_for_backward(rows, ends, *weights)
        return F.grouped_mm(rows, torch.stack(weights).mT, offs=ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, ends, *weights = ctx.saved_tensors
        grad = grad.contiguous()
        grad_rows = F.grouped_mm(grad, torch.stack(weights), offs=ends)
        if not any(ctx.needs_input_grad[2:]):
            return grad_rows, None, *[None] * len(weights)
        return grad_rows, None, *F.grouped_mm(grad.T, rows, offs=ends).unbind()


class _SharedLinear(nn.Module):
    """Stands in for one linear of every expert, during one forward pass."""

    def __init__(self, linears: Iterable[Any], ends: Tensor) -> None:
        super().__init__()
        self.weights = [linear.weight for linear in linears]
        self.ends = ends

    def forward(self, rows: Tensor) -> tuple[Tensor, None]:
        # DDP waits for a weight's all-gather only in a module that is called.
        ensure_params_ready(self.weights)
        return GroupedLinear.apply(rows.contiguous(), self.ends, *self.weights), None


class GroupedExperts(SequentialMLP):
    def forward(self, rows: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, Any]:
        if not len(rows):
            return super().forward(rows, tokens_per_expert, probs)
        ends = devices.send(tokens_per_expert.cumsum(0, dtype=torch.int32), rows.device)
        experts = self.local_experts
        # Megatron's own MLP, for its many activations, around linears that serve all experts.
        together = SimpleNamespace(
            config=experts[0].config,
            activation_func=experts[0].activation_func,
            linear_fc1=_SharedLinear((expert.linear_fc1 for expert in experts), ends),
            linear_fc2=_SharedLinear((expert.linear_fc2 for expert in experts), ends),
        )
        return MLP.forward(together, rows, probs)


class GroupedGEMM(Upgrade):
    name = "grouped_mm"

    def suits(self, module: Any) -> bool:
        if type(module) is not SequentialMLP or module.num_local_experts == 1:
            return False
        if has_hooks(module.local_experts.modules()):  # Nothing would call them.
            return False
        sizes = module.local_experts[0].linear_fc2.weight.shape
        is_aligned = all(size % _ALIGNMENT == 0 for size in sizes)
        return is_aligned and devices.generation() >= devices.AMPERE

    def prove(self) -> None:
        counts = [37, 0, 1, 130]
        ends = torch.tensor(counts, device=self.device).cumsum(0, dtype=torch.int32)

        def grouped(rows: Tensor, weights: Tensor) -> Tensor:
            return GroupedLinear.apply(rows, ends, *weights)

        def in_turn(rows: Tensor, weights: Tensor) -> Tensor:
            return torch.cat(list(map(F.linear, rows.split(counts), weights)))

        self.compare(grouped, in_turn, self.draw(sum(counts), 48), self.draw(len(counts), 80, 48))

    def install(self, stack: ExitStack) -> None:
        for experts in self.modules:
            experts.__class__ = GroupedExperts
            # A rank that gets no tokens runs them in turn. DDP must see the same kind of gradient.
            for expert in experts.local_experts:
                expert.linear_fc1.gradient_accumulation_fusion = False
                expert.linear_fc2.gradient_accumulation_fusion = False
