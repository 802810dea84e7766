"""Failures of the machines, told apart from faults of the code."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist

from megatron_ext.errors import RunFailure

_LOST_CONTACT = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Timed out waiting|Broken pipe|Read error"
    r"|remote process exited|Application timeout"
)


@contextmanager
def explaining_lost_ranks(resume_hint: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (dist.is_initialized() and (found := _LOST_CONTACT.search(str(error)))):
            raise
        raise RunFailure(
            f"lost contact with another rank ({found[0]}). It has died or is stuck: the first "
            f"error of the job is elsewhere. {resume_hint()}"
        ) from error
