"""Attention over a sequence that is spread across ranks, in Megatron's load-balanced order.

Tensors are `[batch, heads, sequence, channels]`.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import all_to_all, gather_from_sequence_parallel_region
from torch import Tensor

from megatron_ext.kernels.causal import Scoring
from megatron_ext.kernels.documents import Attend


def balanced_positions(segments: Sequence[int], rank: int, size: int) -> list[range]:
    """The positions that `rank` holds: an early and a late chunk of each segment.

    `segments` are the bounds of what is balanced separately: the sequence, or each packed document.
    """
    positions = []
    for start, end in itertools.pairwise(segments):
        length = (end - start) // (2 * size)
        for chunk in (rank, 2 * size - 1 - rank):
            positions.append(range(start + chunk * length, start + (chunk + 1) * length))
    return positions


def as_index(positions: Sequence[range], device: torch.device) -> Tensor:
    return torch.cat([torch.arange(run.start, run.stop, device=device) for run in positions])


def _rank_order(segments: Sequence[int], size: int, device: torch.device) -> Tensor:
    """The position of each token when the ranks' shares are laid end to end."""
    runs = [run for rank in range(size) for run in balanced_positions(segments, rank, size)]
    return as_index(runs, device)


def all_gather_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: Scoring,
    segments: Sequence[int],
    bounds: Sequence[Sequence[int]],
    group: dist.ProcessGroup,
    attend: Attend,
) -> Tensor:
    """Keep the queries where they are, and gather every key and value."""
    both = torch.cat([key, value], dim=3).movedim(2, 0).contiguous()
    both = gather_from_sequence_parallel_region(both, tensor_parallel_output_grad=True, group=group)
    both = both[_rank_order(segments, group.size(), both.device).argsort()].movedim(0, 2)
    key, value = both.split([key.shape[3], value.shape[3]], dim=3)
    positions = balanced_positions(segments, group.rank(), group.size())
    return attend(query, key, value, scoring, positions, bounds)


def all_to_all_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: Scoring,
    segments: Sequence[int],
    bounds: Sequence[Sequence[int]],
    group: dist.ProcessGroup,
    attend: Attend,
) -> Tensor:
    """Trade a share of the sequence for a share of the heads, attend, and trade back."""
    size = group.size()
    order = _rank_order(segments, size, query.device)
    natural = order.argsort()

    def share_heads(tensor: Tensor) -> Tensor:
        if tensor.shape[1] % size:  # Too few key heads to go round, so ranks get copies.
            tensor = tensor.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1)
        received = all_to_all(group, tensor.unflatten(1, (size, -1)).movedim(1, 0).contiguous())
        return received.movedim(0, 2).flatten(2, 3).index_select(2, natural)

    if scoring.sinks is not None:
        scoring = dataclasses.replace(scoring, sinks=scoring.sinks.chunk(size)[group.rank()])
    whole = share_heads(query), share_heads(key), share_heads(value)
    output = attend(*whole, scoring, [range(len(order))], bounds)
    shares = output.index_select(2, order).unflatten(2, (size, -1)).movedim(2, 0)
    return all_to_all(group, shares.contiguous()).movedim(0, 1).flatten(1, 2)
