"""The state of callbacks, which is stored with the checkpoint of the same step.

A callback takes part by having `state_dict()` and `load_state_dict(state)`.
"""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing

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


def load_states(callbacks: Iterable[Any], step: Path) -> list[str]:
    """Returns the names of those that have none there."""
    absent = []
    for name, callback in _by_name(callbacks).items():
        if (path := step / _FOLDER / f"{name}.json").exists():
            callback.load_state_dict(json.loads(path.read_bytes()))
        elif (path := step / _FOLDER / name).is_dir():
            wanted = {"state": callback.state_dict()}
            callback.load_state_dict(dist_checkpointing.load(wanted, str(path))["state"])
        else:
            absent.append(name)
    return absent
