"""Files and folders that are whole or absent: written aside, synced, and only then renamed."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_ext.errors import UsageError


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.tmp")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which then takes the place of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_of(path)
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


def require_unused(folder: Path) -> None:
    is_empty = folder.is_dir() and not any(folder.iterdir())
    if os.path.lexists(folder) and not is_empty:
        raise UsageError(f"{folder} exists, and is never overwritten. Give a new or empty folder.")


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Yields a draft folder to fill, which then takes the name of `folder`."""
    target = folder.resolve()
    draft = _draft_of(target)
    try:
        draft.mkdir(parents=True)
        yield draft
        for path in [*draft.rglob("*"), draft]:
            sync(path)
        draft.rename(target)
        sync(target.parent)
    except Exception as error:
        # safetensors reports a full disk with a class of its own, which files/ may not import.
        if isinstance(error, OSError) or type(error).__name__ == "SafetensorError":
            raise UsageError(f"cannot write {folder}: {error}.") from error
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def unwritable(folder: str) -> str | None:
    """Why files cannot be made in `folder`, if they cannot. It leaves nothing behind."""
    if "://" in folder:
        return None
    path = Path(folder).absolute()
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        return f"cannot write in {nearest}: {error.strerror}"
    return None
