"""What gated delta nets and Mamba share: a state in place of keys and values, and a convolution."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from megatron_ext.kernels.attention import is_document_ids
from megatron_ext.kernels.documents import document_bounds

State = list[Tensor]
"""What a text has left behind for its next token. Each tensor has a row for each text."""


class Recurrent:
    """The layer is `in_proj`, a scan along each document, and `out_proj`."""

    in_proj: Any
    out_proj: Any

    def scan(self, projected: Tensor, state: State | None) -> tuple[Tensor, State]:
        """For `[batch, sequence, channels]`. Without a state, each row is the start of a text."""
        raise NotImplementedError

    def scan_documents(self, row: Tensor, bounds: list[int]) -> Tensor:
        """`row` is a batch of one, in which each document starts afresh."""
        parts = (row[:, start:end] for start, end in itertools.pairwise(bounds))
        return torch.cat([self.scan(part, None)[0] for part in parts], dim=1)

    def scan_rows(self, rows: Tensor) -> Tensor:
        return self.scan(rows, None)[0]

    def mixed(self, hidden: Tensor, mask: Tensor | None, packing: PackedSeqParams | None) -> Tensor:
        """The input of `out_proj`."""
        projected = self.in_proj(hidden)[0].transpose(0, 1)
        batch, length, _ = projected.shape
        if bounds := _flat_bounds(batch, length, mask, packing):
            output = self.scan_documents(projected.flatten(end_dim=1)[None], bounds)
            output = output.view(batch, length, -1)
        else:
            output = self.scan_rows(projected)
        return output.transpose(0, 1).contiguous()


def _flat_bounds(
    batch: int, length: int, mask: Tensor | None, packing: PackedSeqParams | None
) -> list[int] | None:
    """Where documents start if the rows are laid end to end. `None` if each row is one."""
    if packing is not None:
        padded = packing.cu_seqlens_q_padded
        starts = packing.cu_seqlens_q if padded is None else padded
        return sorted({*starts.tolist(), length})
    if mask is None:
        return None
    if not is_document_ids(mask):
        raise ValueError("a recurrent layer takes document ids, not a boolean mask")
    by_row = enumerate(document_bounds(ids[:length]) for ids in mask)
    bounds = sorted({row * length + place for row, own in by_row for place in own})
    return bounds if len(bounds) > batch + 1 else None


def causal_convolution(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, tail: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Of each channel by itself, with SiLU. `tail` is the inputs before these, and is returned."""
    kept = weight.shape[-1] - 1
    inputs = inputs.transpose(1, 2)
    whole = F.pad(inputs, (kept, 0)) if tail is None else torch.cat([tail, inputs], dim=2)
    output = F.silu(F.conv1d(whole, weight, bias, groups=len(weight)))
    return output.transpose(1, 2), whole[:, :, whole.shape[2] - kept :].clone()
