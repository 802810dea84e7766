"""Checkpoints that hold only what was trained on top of a frozen model, and name that model."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_ext.checkpoints import folders
from megatron_ext.data.corpus import index_fingerprint
from megatron_ext.errors import UsageError
from megatron_ext.files.versions import require_known_version

BASE_VERSION = 1


def only(is_wanted: Callable[[str], bool]) -> dict[str, Any]:
    """The options with which upstream loads only some of a model's entries."""

    def drop_others(shards: dict[str, Any]) -> None:
        for name in [name for name in shards if not is_wanted(name)]:
            del shards[name]

    return {"model_sharded_state_dict_modifier": drop_others, "strict": False}


def _fingerprint(step: Path) -> str:
    shards = sorted(step.glob("*.distcp"))
    return "".join(index_fingerprint(path)[:16] for path in shards[:1] + shards[-1:])


def base_record(step: Path) -> dict[str, Any]:
    """What is stored among a checkpoint's arguments, as `frozen_base`."""
    return {"version": BASE_VERSION, "path": str(step.resolve()), "fingerprint": _fingerprint(step)}


def find_base(stored: Namespace | None, moved_to: str | None) -> Path | None:
    """The step's folder that a checkpoint names, if it holds only adapters."""
    record = getattr(stored, "frozen_base", None)
    if not record:
        return None
    require_known_version(record["version"], BASE_VERSION, "the checkpoint")
    step = Path(record["path"])
    if moved_to:
        step = Path(moved_to) if Path(moved_to).name == step.name else Path(moved_to, step.name)
    if not step.is_dir():
        raise UsageError(
            f"the checkpoint holds only what was trained on top of {step}, which is not there. "
            "--base-checkpoint says where it is now."
        )
    reason = folders.corruption_reason(step)
    if not reason and _fingerprint(step) != record["fingerprint"]:
        reason = "it differs"
    if reason:
        raise UsageError(f"{step} is not the model that the checkpoint was trained on: {reason}.")
    return step
