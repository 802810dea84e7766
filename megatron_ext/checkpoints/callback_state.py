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


def _by_name(callbacks: Iterable[Any]) -> dict[str, Any]:
    named, seen = {}, Counter[str]()
    for callback in callbacks:
        if hasattr(callback, "state_dict"):
            seen[kind := type(callback).__name__] += 1
            named[kind if seen[kind] == 1 else f"{kind}-{seen[kind]}"] = callback
    return named


def _as_json(state: Any) -> str | None:
    """Unless the state would come back changed."""
    try:
        text = json.dumps(state)
        return text if json.loads(text) == state else None
    except (TypeError, ValueError):
        return None


def save_states(callbacks: Iterable[Any], step: Path) -> None:
    for name, callback in _by_name(callbacks).items():
        state = callback.state_dict()
        text, folder = [_as_json(state)], step / _FOLDER
        dist.broadcast_object_list(text, 0)
        if dist.get_rank() == 0:
            (folder if text[0] else folder / name).mkdir(parents=True, exist_ok=True)
            if text[0]:
                (folder / f"{name}.json").write_text(text[0])
        if not text[0]:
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


def load_states(callbacks: Iterable[Any], step: Path) -> list[str]:
    """Returns the names of those that have none there."""
    absent = []
    for name, callback in _by_name(callbacks).items():
        if (path := step / _FOLDER / f"{name}.json").exists():
            callback.load_state_dict(json.loads(path.read_bytes()))
        elif (path := step / _FOLDER / name).is_dir():
            with on_the_host():
                loaded = dist_checkpointing.load({"state": callback.state_dict()}, str(path))
            callback.load_state_dict(_placed_like(loaded["state"], callback.state_dict()))
        else:
            absent.append(name)
    return absent
