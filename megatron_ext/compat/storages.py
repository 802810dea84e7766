"""Pickled tensors that name no GPU.

A checkpoint pickles some tensors: Adam's step, the loss scale, a callback's state. torch records
each one's device, and restores it there. That fails on a laptop, and on a node it makes every rank
open a context on GPU 0.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

# torch's own handlers start at 10, and the lowest goes first.
_PRIORITY = -100

_is_on = ContextVar("on_the_host", default=False)


def _tag(storage: Any) -> str | None:
    return "cpu" if _is_on.get() and storage.device.type != "meta" else None


def _restore(storage: Any, tag: str) -> Any:
    return storage if _is_on.get() and tag.startswith("cuda") else None


@functools.cache  # torch has no way to take a handler back.
def _register() -> None:
    torch.serialization.register_package(_PRIORITY, _tag, _restore)


@contextmanager
def on_the_host() -> Iterator[None]:
    """Inside, a tensor is pickled as a CPU's, and one that was pickled as a GPU's stays here."""
    _register()
    before = _is_on.set(True)
    try:
        yield
    finally:
        _is_on.reset(before)
