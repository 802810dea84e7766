"""Attention with a soft cap on its logits, as one call of `flex_attention`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from megatron_ext.compat import devices
from megatron_ext.features.gpu_kernels.attention import AttentionUpgrade
from megatron_ext.kernels.causal import Scoring
from megatron_ext.kernels.context_parallel import as_index
from megatron_ext.kernels.documents import attend_within_documents

_BLOCK = 128
_NARROWEST_HEAD = 16


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: Scoring,
    positions: Sequence[range],
    bounds: Sequence[Sequence[int]],
) -> Tensor:
    """Takes and returns what `attend_within_documents` does."""
    if scoring.length_varies:  # Each length would be compiled anew.
        return attend_within_documents(query, key, value, scoring, positions, bounds)
    assert scoring.softcap is not None
    rows = tuple(map(tuple, bounds)) * (len(query) // len(bounds))
    mask = block_mask(tuple(positions), rows, scoring.window, query.device)
    return _capped(query, key, value, scoring.sinks, mask, scoring.scale, scoring.softcap)


class CappedAttention(AttentionUpgrade):
    name = "flex_attention"
    attend = staticmethod(attend)

    def suits(self, module: Any) -> bool:
        if not super().suits(module):
            return False
        config = module.config
        has_kernel = not config.attention_dropout and config.kv_channels >= _NARROWEST_HEAD
        return has_kernel and config.attn_logit_softcapping is not None


@torch.compile(dynamic=False)
def _capped(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    mask: BlockMask,
    scale: float,
    cap: float,
) -> Tensor:
    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    output, extras = flex_attention(
        query, key, value, capped, mask, scale, enable_gqa=True, return_aux=AuxRequest(lse=True)
    )
    if sinks is None:
        return output
    assert extras.lse is not None
    share = torch.sigmoid(extras.lse - sinks.float()[:, None])  # What the sink leaves to the keys.
    return (output * share[..., None]).to(output.dtype)


@functools.lru_cache(maxsize=4)  # All layers of a micro-batch share it.
def block_mask(
    positions: tuple[range, ...],
    rows: tuple[tuple[int, ...], ...],
    window: int | None,
    device: torch.device,
) -> BlockMask:
    """Each query sees one range of keys, so no queries x keys mask need ever be built."""
    latest = as_index(positions, torch.device("cpu"))
    queries, keys = len(latest), rows[0][-1]
    # The kernel also asks about what pads the last block.
    latest = torch.cat([latest, latest[-1:].expand(-queries % _BLOCK)])
    starts = [torch.tensor(row) for row in rows]
    earliest = torch.stack([row[torch.bucketize(latest, row, right=True) - 1] for row in starts])
    if window is not None:
        earliest = earliest.maximum(latest - window)
    earliest = devices.send(earliest.int(), device)
    latest = devices.send(latest.int(), device)

    def is_seen(row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= earliest[row, query]) & (key <= latest[query])

    # For each block of queries, the blocks of keys that some of them see, and that all of them do.
    first = torch.arange(0, keys, _BLOCK, device=device)
    last = first + _BLOCK - 1
    low = earliest.view(len(rows), 1, -1, _BLOCK).aminmax(dim=3, keepdim=True)
    high = latest.view(-1, _BLOCK).aminmax(dim=1, keepdim=True)
    by_some = (last >= low.min) & (first <= high.max)
    by_all = (first >= low.max) & (last <= high.min)
    return BlockMask.from_kv_blocks(
        *_listed(by_some & ~by_all), *_listed(by_all), _BLOCK, is_seen, (queries, keys)
    )


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """How many of each row's blocks are set, and their indices, first."""
    indices = blocks.int().argsort(dim=3, descending=True, stable=True)
    return blocks.sum(dim=3, dtype=torch.int32), indices.int()
