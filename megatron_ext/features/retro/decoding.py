"""Retro's cross-attention, a few tokens at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from megatron_ext.features.retro.attention import ChunkedCrossAttention
from megatron_ext.inference.decoding.cache import Stepper
from megatron_ext.inference.model import LanguageModel


def decode_with(model: LanguageModel, retrieve: Callable[[Tensor], Tensor]) -> None:
    """`retrieve` gives the neighbours of all whole chunks in `[batch, sequence]` tokens."""
    length = model.gpt.config.retro_chunk_length

    def context(tokens: Tensor, before: Tensor | None) -> Tensor | None:
        if before is not None:  # Chunks that were whole already have had their neighbours.
            whole = before.shape[1] - before.shape[1] % length
            tokens = torch.cat([before[:, whole:], tokens], dim=1)
        return model.gpt.embed_neighbors(retrieve(tokens.to(model.device)))

    model.retriever = context
    model.stand_ins[ChunkedCrossAttention] = SteppedCrossAttention


class SteppedCrossAttention(nn.Module):
    """Is given the neighbours of only those chunks that the new tokens complete.

    Encoded neighbours are stored at their chunk's places in the cache, so beams carry them along.
    """

    def __init__(self, attention: ChunkedCrossAttention, stepper: Stepper) -> None:
        super().__init__()
        self.attention, self.stepper = attention, stepper
        self.length = attention.config.retro_chunk_length

    def forward(self, hidden: Tensor, key_value_states: Tensor | None, **_: Any) -> dict[str, Any]:
        start, length, context = self.stepper.cache.length, self.length, key_value_states
        first = max(0, (start + 1) // length - 1)
        if self.attention.encoder is not None:
            context = self._encoded(hidden, context, first)
        if context is None:
            return {"output": torch.zeros_like(hidden)}
        lead = (first + 1) * length - 1 - start
        return {"output": self.attention.attend(hidden, context, lead), "context": context}

    def _encoded(self, hidden: Tensor, neighbors: Tensor | None, first: int) -> Tensor | None:
        """Those of all whole chunks from `first` on."""
        cache, length, config = self.stepper.cache, self.length, self.attention.config
        count, batch, width = hidden.shape
        rows = config.retro_num_neighbors * config.retro_num_retrieved_chunks
        blank = hidden.new_zeros(batch, rows, count, width)
        states, stored = cache.extended(self, hidden.transpose(0, 1)[:, None], blank)
        begin, end = cache.length // length * length, (cache.length + count) // length * length
        if neighbors is not None:
            encoded = self.attention.encode(neighbors, states[:, 0, begin:end].transpose(0, 1))
            by_place = encoded.view(rows, length, batch, -1, width).permute(2, 0, 3, 1, 4)
            stored[:, :, begin:end] = by_place.flatten(2, 3)
        if end == 0:
            return None
        by_chunk = stored[:, :, first * length : end].unflatten(2, (-1, length))
        return by_chunk.permute(1, 3, 0, 2, 4).reshape(rows * length, -1, width)
