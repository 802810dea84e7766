"""Where a run with --train-samples ends, from wherever it stands now."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Rest:
    steps: int
    end: int
    """The samples that have been consumed after the last step."""
    short_batch: int = 0
    """The size of the last step, if that is not the schedule's."""


def rest_of_ramp(schedule: Sequence[tuple[int, int]], consumed: int, total: int, unit: int) -> Rest:
    """`schedule` has each batch size after the sample from which it holds.

    The last step takes the samples that are left, in whole `unit`s.
    """
    steps = 0
    ends = [*(start for start, _ in schedule[1:]), total]
    for (_, batch), end in zip(schedule, ends, strict=True):
        wanted = max(0, -((consumed - end) // batch))  # Until the next size takes over.
        count = min(wanted, max(0, total - consumed) // batch)
        steps += count
        consumed += count * batch
        if count < wanted:
            break
    short_batch = max(0, total - consumed) // unit * unit
    return Rest(steps + bool(short_batch), consumed + short_batch, short_batch)
