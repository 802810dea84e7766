"""Attention in which every query sees every key: an encoder's, or between two sequences."""

from contextlib import nullcontext
from typing import Any

import torch.nn.functional as F
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor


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
            output = F.scaled_dot_product_attention(
                query,
                key,
                value,
                dropout_p=dropout,
                scale=self.scale,
                enable_gqa=query.shape[1] != key.shape[1],
            )
        return output.permute(2, 0, 1, 3).flatten(2)
