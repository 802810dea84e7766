"""How much memory a side takes."""

import ctypes
import resource
from typing import Any

import torch


class _Mallinfo(ctypes.Structure):
    """glibc's `struct mallinfo2`, with names for the two counters that are read."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def live_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.memory_allocated()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    counts = mallinfo()
    return counts.in_use + counts.mapped


class ActivationMeter:
    """What one micro-batch's forward pass leaves allocated for its backward pass."""

    def __init__(self, device: str) -> None:
        self.device, self.bytes = device, 0
        self._hooks: list[Any] = []

    def watch(self, model: torch.nn.Module, is_on: bool) -> None:
        def before(*_: Any) -> None:
            self.bytes = -live_bytes(self.device)

        def after(*_: Any) -> None:
            self.bytes += live_bytes(self.device)

        while self._hooks:
            self._hooks.pop().remove()
        if is_on:
            self._hooks = [
                model.register_forward_pre_hook(before),
                model.register_forward_hook(after),
            ]
