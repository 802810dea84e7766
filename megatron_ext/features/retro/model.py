"""The Retro model."""

from typing import Any

import torch
from torch import Tensor

from megatron_ext.features.retro.attention import ChunkedCrossAttention
from megatron_ext.models.gpt import GPT


def is_retro_weight(name: str) -> bool:
    """Whether a GPT lacks the parameter or checkpoint entry of this name."""
    return ".cross_attention." in name or ".pre_cross_attn_layernorm." in name


class Retro(GPT):
    keyed_like_gpt = False
    """Set while a GPT's checkpoint is loaded, which stores all layers under one key."""

    def forward(
        self,
        *inputs: Any,
        context_input_ids: Tensor | None = None,
        context_position_ids: Tensor | None = None,
        context_mask: None = None,
        neighbor_tokens: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """`context_input_ids` is `[batch * chunks * neighbours, retrieved length]`.

        `neighbor_tokens` is the same, as a batch has it: with a dimension for each of the three.
        """
        if neighbor_tokens is not None:
            context_input_ids = neighbor_tokens.flatten(end_dim=-2)
        if context_mask is not None:
            raise ValueError("Retro takes no context_mask: a missing neighbour is padding")
        context = self.embed_neighbors(context_input_ids, context_position_ids)
        return super().forward(*inputs, extra_block_kwargs={"context": context}, **options)

    def embed_neighbors(self, ids: Tensor | None, positions: Tensor | None = None) -> Tensor | None:
        if ids is None or not len(ids):
            return None
        if positions is None:
            positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        by_neighbor = (
            each.unflatten(0, (-1, self.config.retro_num_neighbors)).transpose(0, 1).flatten(0, 1)
            for each in (ids, positions)
        )
        assert self.embedding is not None
        return self.embedding(*by_neighbor)

    @torch.no_grad()
    def mute_retrieval(self) -> None:
        """The model is then its GPT, and learns from there how much to take from neighbours."""
        for module in self.modules():
            if isinstance(module, ChunkedCrossAttention):
                module.attn.linear_proj.weight.zero_()

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: Any = None
    ) -> dict[str, Any]:
        if not self.keyed_like_gpt:
            metadata = {**(metadata or {}), "non_homogeneous_layers": True}
            return super().sharded_state_dict(prefix, sharded_offsets, metadata)
        # The encoder, which has no counterpart, would refuse to be stacked.
        owners = [layer for layer in self.decoder.layers if hasattr(layer.cross_attention, "attn")]
        set_aside = [layer._modules.pop("cross_attention") for layer in owners]
        try:
            shards = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        finally:
            for layer, attention in zip(owners, set_aside, strict=True):
                layer.cross_attention = attention
        return {name: shard for name, shard in shards.items() if not is_retro_weight(name)}
