"""`rollbacks.json`, beside a run's checkpoints: the steps that it has learnt to skip, and why."""

import json
import secrets
from dataclasses import asdict, dataclass
from pathlib import Path

from megatron_ext.errors import UsageError
from megatron_ext.files.atomic import write_atomically
from megatron_ext.files.versions import require_known_version

NAME = "rollbacks.json"
VERSION = 1


@dataclass(frozen=True)
class Rollback:
    step: int
    reason: str
    back_to: int
    skipped: list[int]


def read(folder: str) -> list[Rollback]:
    path = Path(folder, NAME)
    if not path.exists():
        return []
    try:
        values = json.loads(path.read_bytes())
        require_known_version(values["version"], VERSION, path)
        return [
            Rollback(
                int(each["step"]), each["reason"], each["back_to"], [*map(int, each["skipped"])]
            )
            for each in values["rollbacks"]
        ]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{path} is damaged. Delete it, and give the steps that it skips to --skip-batches."
        ) from error


def write(folder: str, rollbacks: list[Rollback]) -> None:
    values = {"version": VERSION, "rollbacks": [asdict(each) for each in rollbacks]}
    write_atomically(Path(folder, NAME), json.dumps(values, indent=2).encode() + b"\n")


def set_aside(folder: str) -> None:
    """A new run in the folder must not take another's for its own, once it is resumed."""
    path = Path(folder, NAME)
    if path.exists():
        path.rename(path.with_name(f"replaced_{secrets.token_hex(2)}_{NAME}"))
