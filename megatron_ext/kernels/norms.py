"""LayerNorm and RMSNorm as one compiled kernel each, safe under sequence parallelism."""

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megatron_ext.kernels.extra_state import EmptyExtraState


@torch.compile
def _rms_norm(rows: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> Tensor:
    gain = weight.float() + 1 if zero_centered else weight.float()
    return F.rms_norm(rows.float(), gain.shape, gain, eps).to(weight.dtype)


@torch.compile
def _layer_norm(
    rows: Tensor, weight: Tensor, bias: Tensor, eps: float, zero_centered: bool
) -> Tensor:
    gain = weight.float() + 1 if zero_centered else weight.float()
    return F.layer_norm(rows.float(), gain.shape, gain, bias.float(), eps).to(weight.dtype)


def _replicated(config: TransformerConfig, size: int, value: float) -> nn.Parameter:
    parameter = nn.Parameter(torch.full((size,), value, dtype=config.params_dtype))
    # Each rank then sees a part of the sequence, and Megatron sums the gradients so marked.
    parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
    return parameter


class _Norm(EmptyExtraState):
    returns_residual = False

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.zero_centered = config.layernorm_zero_centered_gamma
        self.weight = _replicated(config, hidden_size, 0.0 if self.zero_centered else 1.0)

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 0.0 if self.zero_centered else 1.0)

    def forward(self, hidden: Tensor) -> Tensor:
        # As rows, every caller's shape is served by the same compiled kernel.
        return self.normalize(hidden.flatten(end_dim=-2)).view(hidden.shape)

    def normalize(self, rows: Tensor) -> Tensor:
        raise NotImplementedError


class LayerNorm(_Norm):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5) -> None:
        super().__init__(config, hidden_size, eps)
        self.bias = _replicated(config, hidden_size, 0.0)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.bias)

    def normalize(self, rows: Tensor) -> Tensor:
        return _layer_norm(rows, self.weight, self.bias, self.eps, self.zero_centered)


class RMSNorm(_Norm):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5) -> None:
        super().__init__(config, hidden_size, eps)
        # What --rmsnorm-weight-decay-mult looks for.
        self.weight.is_rmsnorm_weight = True  # type: ignore[attr-defined]

    def normalize(self, rows: Tensor) -> Tensor:
        return _rms_norm(rows, self.weight, self.eps, self.zero_centered)


class _Lightop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, gain: Tensor, eps: float) -> Tensor:
        ctx.lightop = importlib.import_module("lightop")
        result = ctx.lightop.rmsnorm_forward(rows, gain, torch.empty_like(rows), eps, training=True)
        ctx.save_for_backward(rows, result[1], gain)
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        grad_rows, grad_gain = ctx.lightop.rmsnorm_backward(grad.contiguous(), *ctx.saved_tensors)
        return grad_rows, grad_gain, None


class LightopRMSNorm(RMSNorm):
    """RMSNorm on Hygon's `lightop` kernels."""

    def normalize(self, rows: Tensor) -> Tensor:
        gain = self.weight + 1 if self.zero_centered else self.weight
        return _Lightop.apply(rows.to(gain.dtype).contiguous(), gain, self.eps)
