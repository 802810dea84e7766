"""Failures of the machines, told apart from faults of the code."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from megatron_ext.errors import RunFailure

_LOST_CONTACT = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Timed out waiting|Broken pipe|Read error"
    r"|remote process exited|Application timeout"
)
# How torch's zip writer reports a write that the system refused.
_FAILED_WRITE = re.compile(r"file write failed|unexpected pos|iostream error")


def write_failure(error: BaseException | None) -> str | None:
    """Why a file could not be written, if that is what `error` comes down to."""
    if isinstance(error, CheckpointException):
        return next(filter(None, (write_failure(e) for e, _ in error.failures.values())), None)
    if error is None:
        return None
    if isinstance(error, OSError):
        return os.strerror(error.errno) if error.errno else str(error)
    vague = "the disk refused a write" if _FAILED_WRITE.search(str(error)) else None
    return write_failure(error.__cause__ or error.__context__) or vague


@contextmanager
def explaining_lost_ranks(way_on: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (dist.is_initialized() and (found := _LOST_CONTACT.search(str(error)))):
            raise
        raise RunFailure(
            f"lost contact with another rank ({found[0]}). It has died or is stuck: the first "
            f"error of the job is elsewhere. {way_on()}"
        ) from error
