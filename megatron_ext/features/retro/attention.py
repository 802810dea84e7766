"""Cross-attention between chunks and their neighbours, in both directions.

A sample has `l` chunks of `m` tokens, and each has `k` neighbours of `r` tokens. Neighbours enter
as `[r, k * b * l, d]`, so those of one chunk are one sequence of `[r * k, b * l, d]` with no copy.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import MegatronModule
from megatron.core.transformer.attention import CrossAttention, CrossAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor, nn

from megatron_ext.features.retro.config import RetroConfig
from megatron_ext.toolkit.configs import changed


def in_chunks(hidden: Tensor, length: int) -> Tensor:
    """From `[l * m, b, d]` to `[m, b * l, d]`."""
    return hidden.unflatten(0, (-1, length)).permute(1, 2, 0, 3).flatten(1, 2)


def _in_sequence(chunks: Tensor, batch: int) -> Tensor:
    """The inverse of `in_chunks`."""
    return chunks.unflatten(1, (batch, -1)).permute(2, 0, 1, 3).flatten(0, 1)


class _CrossAttentionBase(MegatronModule):
    """Holds Megatron's `CrossAttention`, which cannot group its queries."""

    def __init__(
        self, config: RetroConfig, submodules: CrossAttentionSubmodules, **placement: Any
    ) -> None:
        super().__init__(config)
        ungrouped = changed(config, num_query_groups=config.num_attention_heads)
        self.attn = CrossAttention(
            ungrouped, submodules, attn_mask_type=AttnMaskType.no_mask, **placement
        )

    def cross_attend(self, queries: Tensor, keys: Tensor) -> Tensor:
        output, bias = self.attn(queries, None, key_value_states=keys)
        return output if bias is None else output + bias


class NeighborAttention(_CrossAttentionBase):
    """In the encoder: each neighbour reads the chunk that it was retrieved for."""

    def forward(self, neighbors: Tensor, key_value_states: Tensor, **_: Any) -> dict[str, Tensor]:
        by_chunk = neighbors.reshape(-1, *key_value_states.shape[1:])
        output = self.cross_attend(by_chunk, key_value_states).view(neighbors.shape)
        # The residual is the input after its norm, as in the checkpoints of megatron-core 0.15.
        return {"output": output, "residual": neighbors}


class ChunkedCrossAttention(_CrossAttentionBase):
    """In the decoder: a chunk's neighbours are read from its last token on, for `m` tokens."""

    def __init__(
        self,
        config: RetroConfig,
        submodules: CrossAttentionSubmodules,
        encoder: Callable[..., TransformerBlock] | None = None,
        rotary: Callable[[], nn.Module] | None = None,
        **placement: Any,
    ) -> None:
        super().__init__(config, submodules, **placement)
        self.encoder = encoder(pg_collection=placement["pg_collection"]) if encoder else None
        self.angles = rotary() if rotary and encoder else None

    def forward(self, hidden: Tensor, key_value_states: Tensor | None, **_: Any) -> dict[str, Any]:
        context = key_value_states
        length = self.config.retro_chunk_length
        if context is None:  # No chunk is complete.
            return {"output": torch.zeros_like(hidden)}
        if self.encoder is not None:
            context = self.encode(context, hidden[: len(hidden) // length * length])
        return {"output": self.attend(hidden, context, length - 1), "context": context}

    def encode(self, neighbors: Tensor, chunks: Tensor) -> Tensor:
        """`[r * k, b * l, d]`, given the decoder's states of whole chunks."""
        assert self.encoder is not None
        chunks = in_chunks(chunks, self.config.retro_chunk_length)
        angles = None if self.angles is None else self.angles(len(neighbors))
        encoded = self.encoder(neighbors, None, context=chunks, rotary_pos_emb=angles)
        return encoded.reshape(-1, *chunks.shape[1:])

    def attend(self, hidden: Tensor, encoded: Tensor, lead: int) -> Tensor:
        """The first chunk's neighbours apply from place `lead` of `hidden`, which can be < 0."""
        length = self.config.retro_chunk_length
        batch = hidden.shape[1]
        chunks = encoded.shape[1] // batch
        # Shifted and padded, so that each run of `m` tokens lines up with the neighbours it reads.
        spare = chunks * length + lead - len(hidden)
        aligned = F.pad(hidden, (0, 0, 0, 0, -lead, spare))
        output = _in_sequence(self.cross_attend(in_chunks(aligned, length), encoded), batch)
        return F.pad(output, (0, 0, 0, 0, lead, -spare)) * self.config.retro_attention_gate


def cross_attention_add(training: bool, fused: bool) -> Callable[..., Tensor]:
    """A layer's `cross_attn_bda`, for the results of the modules above."""
    add = get_bias_dropout_add(training, fused)

    def unpacking(result: dict[str, Tensor], residual: Tensor, dropout: float) -> Tensor:
        return add((result["output"], None), result.get("residual", residual), dropout)

    return unpacking
