"""The core attention module that Megatron's attention layers are built around."""

import dataclasses
from contextlib import nullcontext
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import get_cuda_rng_tracker, set_tensor_model_parallel_attributes
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import (
    is_layer_window_attention,
    make_sharded_tensors_for_checkpoint,
)
from torch import Tensor, nn

from megatron_ext.kernels.causal import Scoring, causal_attention
from megatron_ext.kernels.context_parallel import all_gather_attention, all_to_all_attention
from megatron_ext.kernels.documents import Attend, attend_within_documents, document_bounds
from megatron_ext.kernels.extra_state import EmptyExtraState


def is_document_ids(attention_mask: Tensor | None) -> bool:
    """Whether a model's `attention_mask` holds document ids, and not Megatron's boolean mask.

    The ids are `[batch, sequence + 1]`: one for each token of the whole sequence, on every
    context-parallel rank, and one for the last label. They are best kept on the CPU.
    """
    return attention_mask is not None and attention_mask.ndim == 2


class FusedAttention(MegatronModule, EmptyExtraState):
    """Causal self-attention, within documents and across context-parallel ranks where asked."""

    config: TransformerConfig
    prefer_tiles = False

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        attn_mask_type: AttnMaskType,
        attention_type: str,
        pg_collection: ProcessGroupCollection,
        softmax_scale: float | None = None,
        cp_comm_type: str | None = None,
        k_channels: int | None = None,
        v_channels: int | None = None,
    ) -> None:
        super().__init__(config)
        if attn_mask_type != AttnMaskType.causal or attention_type != "self":
            raise ValueError("FusedAttention is causal self-attention only")
        self.tp_group = pg_collection.tp
        self.cp_group = pg_collection.cp
        self.scale = softmax_scale or (k_channels or config.kv_channels) ** -0.5
        self.across_ranks = all_to_all_attention if cp_comm_type == "a2a" else all_gather_attention
        self.attend: Attend = attend_within_documents
        windowed = is_layer_window_attention(
            config.window_size, config.window_attn_skip_freq, layer_number
        )
        self.window: int | None = None
        if windowed and config.window_size[0] >= 0:
            self.window = config.window_size[0]

        sinks = torch.zeros(config.num_attention_heads // self.tp_group.size())
        self.softmax_offset: Tensor | None
        if config.softmax_type == "learnable":
            self.softmax_offset = nn.Parameter(config.init_method(sinks.to(config.params_dtype)))
            set_tensor_model_parallel_attributes(self.softmax_offset, True, 0, 1)
        else:
            fixed = sinks if config.softmax_type == "off-by-one" else None
            self.register_buffer("softmax_offset", fixed, persistent=False)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
    ) -> Tensor:
        """Takes `[sequence, batch, heads, channels]`, without the batch if it is packed."""
        if attention_bias is not None:
            raise ValueError("FusedAttention takes no attention bias")
        packed = query.ndim == 3
        query, key, value = (
            (tensor[:, None] if packed else tensor).permute(1, 2, 0, 3)
            for tensor in (query, key, value)
        )
        scoring = self.scoring()
        # Each rank's heads need their own dropout. Sequence parallelism forks for the whole layer.
        own_rng = scoring.dropout > 0 and not self.config.sequence_parallel
        with get_cuda_rng_tracker().fork() if own_rng else nullcontext():
            output = self._attend(query, key, value, scoring, attention_mask, packed_seq_params)
        output = output.permute(2, 0, 1, 3).flatten(2)
        return output[:, 0] if packed else output

    def scoring(self) -> Scoring:
        return Scoring(
            scale=self.scale,
            dropout=self.config.attention_dropout if self.training else 0.0,
            window=self.window,
            softcap=self.config.attn_logit_softcapping,
            sinks=self.softmax_offset,
            prefer_tiles=self.prefer_tiles,
        )

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scoring: Scoring,
        mask: Tensor | None,
        packing: PackedSeqParams | None,
    ) -> Tensor:
        length = key.shape[2] * self.cp_group.size()
        if length != self.config.max_seq_length_per_sample:
            scoring = dataclasses.replace(scoring, length_varies=True)
        segments = [0, length]
        if packing is not None:
            padded = packing.cu_seqlens_q_padded
            starts = packing.cu_seqlens_q if padded is None else padded
            segments = sorted({*starts.tolist(), length})
            bounds = [segments]
        elif mask is None:
            bounds = [segments]
        elif is_document_ids(mask):
            bounds = [document_bounds(row[:length]) for row in mask]
        elif self.cp_group.size() == 1:
            return causal_attention(query, key, value, scoring, hidden=mask)
        else:
            raise ValueError("context parallelism takes document ids, not a boolean mask")

        if self.cp_group.size() > 1:
            layout = segments, bounds, self.cp_group
            return self.across_ranks(query, key, value, scoring, *layout, self.attend)
        positions = [range(length - query.shape[2], length)]
        return self.attend(query, key, value, scoring, positions, bounds)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: Any = None
    ) -> dict[str, Any]:
        if not isinstance(self.softmax_offset, nn.Parameter):  # TE then stores nothing either.
            return {f"{prefix}_extra_state": LocalNonpersistentObject(None)}
        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            {"softmax_offset": 0},
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=metadata["dp_cp_group"],
        )


class TiledAttention(FusedAttention):
    """For the CPUs on which `tiled_attention` is faster than torch's kernel."""

    prefer_tiles = True
