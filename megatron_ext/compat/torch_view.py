"""A view of `torch` in which the one CUDA device is the CPU. Only Megatron's modules see it."""

import functools
import os
import resource
import sys
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

_CPU = torch.device("cpu")

_FACTORIES = (
    "arange as_tensor empty empty_like eye full full_like linspace ones ones_like rand randint "
    "randn randperm tensor zeros zeros_like"
)


def _view(module: ModuleType, **overrides: Any) -> ModuleType:
    view = ModuleType(module.__name__)
    vars(view).update(overrides, __getattr__=functools.partial(getattr, module))
    return view


def _nothing(*_args: Any, **_kwargs: Any) -> None:
    pass


def _no_context(*_args: Any, **_kwargs: Any) -> nullcontext[None]:
    return nullcontext()


def _on_cpu(device: Any) -> Any:
    return _CPU if isinstance(device, int) or str(device).startswith("cuda") else device


def _factory_on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, device: Any = None, pin_memory: bool = False, **kwargs: Any) -> Any:
        return factory(*args, device=_on_cpu(device), **kwargs)

    return create


class _DeviceType(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch.device)

    def __call__(cls, kind: Any, *index: Any) -> torch.device:
        return _CPU if _on_cpu(kind) is _CPU else torch.device(kind, *index)


class _Device(metaclass=_DeviceType):
    pass


class _Event:
    """CPU work is done by the time its call returns, so there is never anything to wait for."""

    __init__ = record = wait = synchronize = _nothing

    def query(self) -> bool:
        return True


class _Stream(_Event):
    wait_stream = wait_event = __enter__ = __exit__ = _nothing

    def record_event(self, event: _Event | None = None) -> _Event:
        return event or _Event()


def _peak_resident_bytes(*_args: Any) -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def _get_rng_state(*_args: Any, **_kwargs: Any) -> torch.Tensor:
    return torch.get_rng_state()


def _set_rng_state(state: torch.Tensor, *_args: Any, **_kwargs: Any) -> None:
    torch.set_rng_state(state)


def build_torch_view() -> ModuleType:
    stream = _Stream()
    # Megatron chooses features by GPU generation. Hopper is the one it asks least of.
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    properties = SimpleNamespace(name="CPU", major=9, minor=0, total_memory=memory)
    cuda = _view(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: _CPU,
        set_device=_nothing,
        device=_no_context,
        get_device_name=lambda *_: properties.name,
        get_device_properties=lambda *_: properties,
        get_device_capability=lambda *_: (properties.major, properties.minor),
        Event=_Event,
        Stream=_Stream,
        current_stream=lambda *_, **__: stream,
        default_stream=lambda *_, **__: stream,
        stream=_no_context,
        set_stream=_nothing,
        synchronize=_nothing,
        is_current_stream_capturing=lambda: False,
        empty_cache=_nothing,
        max_memory_allocated=_peak_resident_bytes,
        max_memory_reserved=_peak_resident_bytes,
        manual_seed=torch.default_generator.manual_seed,
        initial_seed=torch.initial_seed,
        get_rng_state=_get_rng_state,
        set_rng_state=_set_rng_state,
        random=_view(torch.cuda.random, get_rng_state=_get_rng_state),
        nvtx=_view(torch.cuda.nvtx, range_push=_nothing, range_pop=_nothing, range=_no_context),
    )
    factories = {name: _factory_on_cpu(getattr(torch, name)) for name in _FACTORIES.split()}
    return _view(torch, cuda=cuda, device=_Device, **factories)
