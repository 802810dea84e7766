"""Attention in which every query sees every key: an encoder's, or between two sequences."""

from contextlib import nullcontext
from typing import Any

from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor

from megatron_ext.kernels.sdpa import sdpa


class FullAttention(MegatronModule):
    def __init__(
        self, config: TransformerConfig, softmax_scale: float | None = None, **_: Any
    ) -> None:
        super().__init__(config)
        self.scale = softmax_scale

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        """Takes `[sequence, batch, heads, channels]`."""
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        dropout = self.config.attention_dropout if self.training else 0.0
        # Each rank's heads need their own dropout.
        with get_cuda_rng_tracker().fork() if dropout else nullcontext():
            output = sdpa(query, key, value, dropout=dropout, scale=self.scale)
        return output.permute(2, 0, 1, 3).flatten(2)
