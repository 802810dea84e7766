"""Checkpoint entries for a flat span of a parameter, as the distributed optimizer gives a rank.

Megatron's entries are boxes within a stored tensor. A span is a few boxes: the end of one row, some
whole rows, and the start of another.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor

Box = tuple[tuple[int, ...], tuple[int, ...]]
"""Its first corner, and its shape."""


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """In order, the boxes that hold a row-major tensor's elements from `start` up to `stop`."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, row_size)
        whole_rows = (stop - start) // row_size
        if column == 0 and whole_rows:
            yield (row, *[0] * len(shape[1:])), (whole_rows, *shape[1:])
            start += whole_rows * row_size
        else:
            end = min(row_size, column + stop - start)
            for corner, size in boxes(shape[1:], column, end):
                yield (row, *corner), (1, *size)
            start += end - column


def _pieces(entry: ShardedTensor | ShardedTensorFactory) -> Iterator[tuple[ShardedTensor, int]]:
    """The entry's plain parts, and where each starts in the flat parameter. SwiGLU's has two."""
    parts: Any = [entry] if isinstance(entry, ShardedTensor) else entry.build()
    whole = entry.data
    for part in nested_values(parts):
        is_view = part.data.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()
        if not (is_view and part.data.is_contiguous()):
            raise NotImplementedError(f"{entry.key} is not stored in the order of its elements")
        yield part, part.data.storage_offset() - whole.storage_offset()


def span_entries(
    entry: ShardedTensor | ShardedTensorFactory, values: Tensor, start: int, replica: int | None
) -> Iterator[ShardedTensor]:
    """Entries under `entry`'s key that are views of `values`, its flat elements from `start` on.

    `replica` numbers the data-parallel ranks that hold this same span. `None` means that all do.
    """
    for piece, begin in _pieces(entry):
        first = max(start, begin)
        last = min(start + len(values), begin + piece.data.numel())
        stacked = piece.global_offset[: piece.prepend_axis_num]
        own = piece.global_offset[piece.prepend_axis_num :]
        # A replica's id is that along the pipeline, tensor and data-parallel axes.
        replica_id = piece.replica_id if replica is None else (*piece.replica_id[:-1], replica)
        for corner, shape in boxes(piece.local_shape, first - begin, last - begin):
            size = math.prod(shape)
            yield dataclasses.replace(
                piece,
                data=values[first - start : first - start + size].view(shape),
                dtype=values.dtype,
                local_shape=shape,
                global_offset=(*stacked, *map(sum, zip(own, corner, strict=True))),
                axis_fragmentations=None,
                replica_id=replica_id,
            )
            first += size
