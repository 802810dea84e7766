"""What is slow to make and can be made again: converted models, and tokenized files."""

import atexit
import fcntl
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from megatron_ext.errors import print_notices
from megatron_ext.files.atomic import unwritable
from megatron_ext.files.failures import writing

VARIABLE = "MEGATRON_EXT_CACHE"


def cache_root(chosen: str | None = None) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "megatron_ext")
    return Path(chosen or os.environ.get(VARIABLE) or usual).absolute()


@functools.cache
def scratch_root() -> Path:
    """For what cannot be kept. It lasts as long as this process."""
    folder = tempfile.mkdtemp(prefix="megatron_ext-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:20]


def file_identity(path: Path) -> tuple[str, int, int]:
    """It changes when the file does."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def made_once(folder: Path, make: Callable[[Path], object], may_move: bool = True) -> Path:
    """The folder, which `make` must create whole or not at all. Other processes wait for it.

    With `may_move`, a cache that cannot be written is no error, and another folder is returned.
    """
    if folder.is_dir():
        return folder
    if may_move and (reason := unwritable(str(folder.parent))):
        folder = scratch_root() / folder.name
        print_notices([f"{reason}, so the data is tokenized at each start. Set {VARIABLE}."])
    with writing(folder.parent):
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = open(f"{folder}.lock", "a")  # noqa: SIM115
    with lock:
        with suppress(OSError):  # Some cluster file systems have no locks.
            fcntl.lockf(lock, fcntl.LOCK_EX)
        try:
            if not folder.is_dir():
                make(folder)
        except Exception:
            if not folder.is_dir():  # Or another process, which no lock held back, was first.
                raise
    return folder
