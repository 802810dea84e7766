"""A folder of checkpoints: which are whole, and which one a run goes on from."""

import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from megatron_ext.errors import UsageError
from megatron_ext.files.versions import require_known_version

MANIFEST = "megatron_ext.json"
MANIFEST_VERSION = 1
TRACKER = "latest_checkpointed_iteration.txt"
LATEST_STATE = "latest_train_state.pt"

_STEP_NAME = re.compile("iter_([0-9]{7}|[1-9][0-9]{7,})")
_ZIP_END = b"PK\x05\x06"
_ZIP_END_BYTES = 22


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
    checksums: dict[str, int] = field(default_factory=dict)
    version: int = MANIFEST_VERSION

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode() + b"\n"


def checksums(folder: Path, sizes: dict[str, int]) -> dict[str, int]:
    """Of the small files, which cost nothing to read, and hold the run's position and settings."""
    small = [name for name, size in sizes.items() if size < 2**20 and not name.endswith(".distcp")]
    return {name: zlib.crc32((folder / name).read_bytes()) for name in small}


def read_manifest(folder: Path) -> Manifest | None:
    """`None` for another tool's checkpoint. A damaged one is a `ValueError`."""
    path = folder / MANIFEST
    if not path.exists():
        return None
    try:
        values = json.loads(path.read_bytes())
        require_known_version(values["version"], MANIFEST_VERSION, folder)
        return Manifest(
            str(values["run"]),
            {name: int(size) for name, size in values["sizes"].items()},
            {name: float(score) for name, score in values["validation"].items()},
            values.get("parameter_order"),
            dict(values.get("checksums", {})),
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{MANIFEST} is damaged") from error


def step_folder(root: str | Path, step: int) -> Path:
    return Path(root, f"iter_{step:07d}")


def step_of(folder: Path) -> int | None:
    """The number in a step's name."""
    match = _STEP_NAME.fullmatch(folder.name)
    return int(match[1]) if match else None


def steps_in(root: str | Path) -> dict[int, Path]:
    """The oldest first."""
    found = ((step_of(path), path) for path in Path(root).glob("iter_*") if path.is_dir())
    return dict(sorted((step, path) for step, path in found if step is not None))


def absent(folder: Path) -> UsageError:
    present = ", ".join(path.name for path in list(steps_in(folder.parent).values())[-5:])
    return UsageError(
        f"{folder} does not exist. {folder.parent} has: {present or 'no numbered step'}."
    )


def corruption_reason(folder: Path) -> str | None:
    """Why a checkpoint is not whole. No tensor is read, and no pickle."""
    try:
        manifest = read_manifest(folder)
        return next(_changed_files(folder, manifest) if manifest else _cut_files(folder), None)
    except (OSError, ValueError) as error:
        return str(error)


def _changed_files(folder: Path, manifest: Manifest) -> Iterator[str]:
    for name, size in manifest.sizes.items():
        if not (path := folder / name).is_file():
            yield f"{name} is missing"
        elif (found := path.stat().st_size) != size:
            yield f"{name} has {found:,} bytes, not {size:,}"
    for name, checksum in manifest.checksums.items():
        if zlib.crc32((folder / name).read_bytes()) != checksum:
            yield f"the bytes of {name} have changed"


def _cut_files(folder: Path) -> Iterator[str]:
    """Each format's files end in a zip archive, and a distributed one's index is written last."""
    shards = list(folder.glob("*.distcp"))
    pickles = list(folder.glob("mp_rank_*/*.pt"))
    if not (shards or pickles or (folder / "metadata.json").exists()):
        yield "it has no weights"
    if shards and not (folder / ".metadata").exists():
        yield ".metadata is missing"
    for path in shards + pickles:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(max(0, size - _ZIP_END_BYTES))
            if (size or path in pickles) and not file.read().startswith(_ZIP_END):
                yield f"{path.relative_to(folder)} is cut short"


def tracked_step(root: str | Path) -> int | None:
    """The step that the tracker file names. `None` if there is none, or it says release."""
    path = Path(root, TRACKER)
    if not path.is_file():
        return None
    text = path.read_text("ascii", "replace").strip()  # Megatron reads it too, and no other way.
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
    wanted = asked or tracked_step(root)
    if not wanted:
        wanted = _step_of_latest_state(root)
        if not wanted:
            return asked
        if Path(root, TRACKER).exists():  # It says release or 0, which --ckpt-step cannot.
            raise UsageError(
                f"{Path(root, LATEST_STATE)} names step {wanted}, and Megatron goes by it. "
                f"To go back to what {TRACKER} names, delete {LATEST_STATE}."
            )
    steps = steps_in(root)
    folder = step_folder(root, wanted)
    if wanted not in steps:
        raise absent(folder)
    reason = corruption_reason(folder)
    if not reason:
        return wanted
    if asked:
        raise UsageError(f"{folder} is torn: {reason}.")
    for step in reversed(steps):
        if step < wanted and not corruption_reason(steps[step]):
            notices.append(f"WARNING: {folder} is torn: {reason}. Going back to step {step}.")
            return step
    raise UsageError(f"{folder} is torn: {reason}. No older checkpoint there is whole.")
