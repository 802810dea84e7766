"""Attention within documents: each is attended on its own, so none can see another."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megatron_ext.kernels.causal import Scoring, causal_attention

Attend = Callable[..., Tensor]
"""Has the arguments of `attend_within_documents`."""


def document_bounds(document_ids: Tensor) -> list[int]:
    """Where each document of one row starts, and where the row ends."""
    lengths = torch.unique_consecutive(document_ids, return_counts=True)[1]
    return [0, *itertools.accumulate(lengths.tolist())]


def attend_within_documents(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: Scoring,
    positions: Sequence[range],
    bounds: Sequence[Sequence[int]],
) -> Tensor:
    """Causal attention from queries at `positions` to keys that cover the whole sequence.

    `bounds` holds `document_bounds` for each row of the batch, or once for all rows.
    """
    if len(bounds) == 1:
        return _attend_row(query, key, value, scoring, positions, bounds[0])
    rows = zip(query.split(1), key.split(1), value.split(1), bounds, strict=True)
    return torch.cat([_attend_row(q, k, v, scoring, positions, row) for q, k, v, row in rows])


def _attend_row(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: Scoring,
    positions: Sequence[range],
    bounds: Sequence[int],
) -> Tensor:
    documents = list(itertools.pairwise(bounds))
    if len(documents) == len(positions) == 1 and len(positions[0]) == key.shape[2]:
        return causal_attention(query, key, value, scoring)

    scoring = dataclasses.replace(scoring, length_varies=True)
    # Split, not sliced: the gradient of a slice is as large as the whole sequence.
    lengths = [end - start for start, end in documents]
    keys = key.split(lengths, dim=2)
    values = value.split(lengths, dim=2)
    # A piece is the queries of one run in one document: (document, keys seen, queries).
    pieces = []
    for run in positions:
        for document, (start, end) in enumerate(documents):
            stop = min(run.stop, end)
            overlap = stop - max(run.start, start)
            if overlap > 0:
                pieces.append((document, stop - start, overlap))
    queries = query.split([overlap for _, _, overlap in pieces], dim=2)
    outputs = [
        causal_attention(piece, keys[document][:, :, :seen], values[document][:, :, :seen], scoring)
        for piece, (document, seen, _) in zip(queries, pieces, strict=True)
    ]
    return torch.cat(outputs, dim=2)
