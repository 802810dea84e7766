"""The state of callbacks, which is stored with the checkpoint of the same step.

A callback takes part by having `state_dict()` and `load_state_dict(state)`.
"""

import itertools
import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing

from megatron_ext.compat.storages import on_the_host

_FOLDER = "callbacks"


NamedCallbacks = Iterable[tuple[str, Any]]
"""A feature's callback has the name that it gave. Any other has its class's."""


def _by_name(callbacks: NamedCallbacks) -> dict[str, Any]:
    """Those with a state. A second of one name gets a number."""
    stateful = {}
    seen = Counter[str]()
    for name, callback in callbacks:
        if hasattr(callback, "state_dict"):
            seen[name] += 1
            stateful[name if seen[name] == 1 else f"{name}-{seen[name]}"] = callback
    return stateful


def _as_json(state: Any) -> str | None:
    """Unless the state would come back changed."""
    try:
        text = json.dumps(state, allow_nan=False)
        return text if json.loads(text) == state else None
    except (TypeError, ValueError):
        return None


def save_states(callbacks: NamedCallbacks, step: Path) -> None:
    for name, callback in _by_name(callbacks).items():
        state = callback.state_dict()
        folder = step / _FOLDER
        shared = [_as_json(state)]
        dist.broadcast_object_list(shared, 0)
        if text := shared[0]:
            if dist.get_rank() == 0:
                folder.mkdir(parents=True, exist_ok=True)
                (folder / f"{name}.json").write_text(text)
        else:  # It has tensors, which may be sharded.
            if dist.get_rank() == 0:
                (folder / name).mkdir(parents=True, exist_ok=True)
            dist.barrier()
            dist_checkpointing.save({"state": state}, str(folder / name))


def _placed_like(loaded: Any, present: Any) -> Any:
    """A tensor is stored without its device, and goes where the callback has that one now."""
    if torch.is_tensor(loaded) and torch.is_tensor(present):
        return loaded.to(present.device)
    if isinstance(loaded, dict) and isinstance(present, dict):
        for key in loaded.keys() & present.keys():
            loaded[key] = _placed_like(loaded[key], present[key])
    elif type(loaded) in (list, tuple) and type(present) is type(loaded):
        pairs = zip(loaded, itertools.chain(present, itertools.repeat(None)), strict=False)
        return type(loaded)(_placed_like(*pair) for pair in pairs)
    return loaded


def load_states(callbacks: NamedCallbacks, step: Path) -> list[str]:
    """Returns the names of those that have none there."""
    absent = []
    for name, callback in _by_name(callbacks).items():
        if (path := step / _FOLDER / f"{name}.json").exists():
            callback.load_state_dict(json.loads(path.read_bytes()))
        elif (path := step / _FOLDER / name).is_dir():
            with on_the_host():
                loaded = dist_checkpointing.load({"state": callback.state_dict()}, str(path))
            callback.load_state_dict(_placed_like(loaded["state"], callback.state_dict()))
        elif not getattr(callback, "has_optional_state", False):
            absent.append(name)
    return absent
