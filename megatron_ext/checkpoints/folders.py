"""A folder of checkpoints: which are whole, and which one a run goes on from."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from megatron_ext.errors import UsageError

MANIFEST = "megatron_ext.json"
MANIFEST_VERSION = 1
TRACKER = "latest_checkpointed_iteration.txt"
LATEST_STATE = "latest_train_state.pt"

_STEP_NAME = re.compile("iter_([0-9]{7}|[1-9][0-9]{7,})")
_ZIP_END, _ZIP_END_BYTES = b"PK\x05\x06", 22


@dataclass(frozen=True)
class Manifest:
    """Written into a checkpoint once all its other files are."""

    run: str
    """The same through all of a run's restarts."""
    sizes: dict[str, int]
    validation: dict[str, float]
    """The results of this step's validation, if it had one."""
    parameter_order: str | None = None
    """A fingerprint of the order in the distributed optimizer's buckets."""
    version: int = MANIFEST_VERSION

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode() + b"\n"


def read_manifest(folder: Path) -> Manifest | None:
    """`None` for another tool's checkpoint. A damaged one is a `ValueError`."""
    path = folder / MANIFEST
    if not path.exists():
        return None
    try:
        values = json.loads(path.read_bytes())
        if values["version"] > MANIFEST_VERSION:
            raise UsageError(f"{folder} was written by a newer megatron_ext. Upgrade to read it.")
        return Manifest(
            str(values["run"]),
            {name: int(size) for name, size in values["sizes"].items()},
            {name: float(score) for name, score in values["validation"].items()},
            values.get("parameter_order"),
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{MANIFEST} is damaged") from error


def step_folder(root: str | Path, step: int) -> Path:
    return Path(root, f"iter_{step:07d}")


def steps_in(root: str | Path) -> dict[int, Path]:
    """The oldest first."""
    folders = (path for path in Path(root).glob("iter_*") if _STEP_NAME.fullmatch(path.name))
    return dict(sorted((int(path.name[5:]), path) for path in folders if path.is_dir()))


def flaw(folder: Path) -> str | None:
    """Why a checkpoint is not whole. No tensor is read, and no pickle."""
    try:
        manifest = read_manifest(folder)
        return next(_wrong_sizes(folder, manifest) if manifest else _cut_files(folder), None)
    except (OSError, ValueError) as error:
        return str(error)


def _wrong_sizes(folder: Path, manifest: Manifest) -> Iterator[str]:
    for name, size in manifest.sizes.items():
        if not (path := folder / name).is_file():
            yield f"{name} is missing"
        elif (found := path.stat().st_size) != size:
            yield f"{name} has {found:,} bytes, not {size:,}"


def _cut_files(folder: Path) -> Iterator[str]:
    """Each format's files end in a zip archive, and a distributed one's index is written last."""
    shards, pickles = list(folder.glob("*.distcp")), list(folder.glob("mp_rank_*/*.pt"))
    if not (shards or pickles or (folder / "metadata.json").exists()):
        yield "it has no weights"
    if shards and not (folder / ".metadata").exists():
        yield ".metadata is missing"
    for path in shards + pickles:
        with path.open("rb") as file:
            file.seek(max(0, (size := os.fstat(file.fileno()).st_size) - _ZIP_END_BYTES))
            if (size or path in pickles) and not file.read().startswith(_ZIP_END):
                yield f"{path.relative_to(folder)} is cut short"


def tracked_step(root: str | Path) -> int | None:
    """The step that the tracker file names. `None` if there is none, or it says release."""
    path = Path(root, TRACKER)
    if not path.is_file():
        return None
    text = path.read_bytes().decode("utf-8", "replace").strip()
    if text == "release":
        return None
    if not text:  # Megatron's own saving was killed while it wrote.
        return max(steps_in(root), default=None)
    if not re.fullmatch("[0-9]+", text):
        raise UsageError(f"{path} must hold a step's number alone, in ASCII, not {text[:40]!r}.")
    return int(text)


def _step_of_latest_state(root: str) -> int | None:
    """The step that Megatron would choose. Its file is a copy of one in that step's folder."""
    with suppress(OSError):
        latest = Path(root, LATEST_STATE).read_bytes()
        for step, folder in reversed(steps_in(root).items()):
            if (own := folder / "train_state.pt").is_file() and own.read_bytes() == latest:
                return step
    return None


def step_to_load(root: str, asked: int | None, notices: list[str]) -> int | None:
    """`None` leaves the choice to Megatron, which ignores the tracker file where it can."""
    if "://" in root:
        return asked
    if not (wanted := asked or tracked_step(root)):
        if not (wanted := _step_of_latest_state(root)):
            return asked
        if Path(root, TRACKER).exists():  # It says release or 0, which --ckpt-step cannot.
            raise UsageError(
                f"{Path(root, LATEST_STATE)} names step {wanted}, and Megatron goes by it. "
                f"To go back to what {TRACKER} names, delete {LATEST_STATE}."
            )
    steps, folder = steps_in(root), step_folder(root, wanted)
    if wanted not in steps:
        present = ", ".join(path.name for path in list(steps.values())[-5:])
        raise UsageError(f"{folder} does not exist. {root} has: {present or 'no numbered step'}.")
    if not (reason := flaw(folder)):
        return wanted
    older = (step for step in reversed(steps) if step < wanted and not flaw(steps[step]))
    if asked or not (whole := next(older, None)):
        others = "" if asked else " No older checkpoint there is whole."
        raise UsageError(f"{folder} is torn: {reason}.{others}")
    notices.append(f"WARNING: {folder} is torn: {reason}. Going back to step {whole}.")
    return whole
