"""Work that is done in blocks, each one file, so that it can be shared, stopped and continued."""

import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ext.errors import UsageError, require
from megatron_ext.files.atomic import replacing, write_atomically
from megatron_ext.files.text import read_text

Arrays = dict[str, np.ndarray]

_PINNED = "megatron_ext.json"


def _h5py() -> Any:
    return require("h5py", "Retro", "retro")


@contextmanager
def creating(path: Path) -> Iterator[Any]:
    """An HDF5 file that appears only once it is whole."""
    with replacing(path) as draft, _h5py().File(draft, "w") as file:
        yield file


def write_arrays(path: Path, arrays: Arrays) -> None:
    with creating(path) as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array)


def read_array(path: Path, name: str) -> np.ndarray:
    """Mapped, so that it costs no memory and survives a data loader's fork."""
    try:
        with _h5py().File(path, "r", locking=False) as file:
            array = file[name]
            offset = array.id.get_offset()
            if offset is None:  # It is empty, or not stored in one piece.
                return array[...]
            return np.memmap(path, array.dtype, "r", offset, array.shape)
    except (OSError, KeyError, ValueError) as error:
        raise unreadable(path) from error


def unreadable(path: Path) -> UsageError:
    finding = "is damaged. Delete it and" if path.exists() else "is missing. Restore it, or"
    return UsageError(f"{path} {finding} run retro build again.")


def blocks_of(folder: Path, total: int, size: int) -> dict[Path, range]:
    """Each block's file, named as megatron-core 0.15 names it, and the items that it holds."""
    digits = math.ceil(math.log(max(total, 1)) / math.log(10)) + 1
    spans = (range(start, min(start + size, total)) for start in range(0, total, size))
    return {folder / f"{s.start:0{digits}}-{s.stop:0{digits}}.hdf5": s for s in spans}


@dataclass
class BuildRanks:
    """The ranks of a build, which share a file system."""

    rank: int
    size: int
    wait: Callable[[], None]
    """Returns once all ranks have called it."""
    progress: Callable[[str, int], AbstractContextManager[Callable[[int], None]]]
    validates: float | None = None
    """The share of existing blocks to compute again, where nothing is to be built."""
    validated: int = 0

    def compute_blocks(
        self, title: str, blocks: dict[Path, range], work: Callable[[range], Arrays]
    ) -> None:
        """The ranks take the blocks in turn, and skip those that an earlier build has written."""
        mine = dict(list(blocks.items())[self.rank :: self.size])
        missing = {path: span for path, span in mine.items() if not path.exists()}
        if self.validates:
            written = [path for path in mine if path not in missing]
            for path in written[:: math.floor(1 / self.validates)]:
                _require_same(path, work(blocks[path]))
                self.validated += 1
        elif missing:
            with self.progress(title, sum(map(len, missing.values()))) as advance:
                for path, span in missing.items():
                    write_arrays(path, work(span))
                    advance(len(span))
        self.wait()

    def on_first_rank(self, result: Path, work: Callable[[], None]) -> None:
        """Do `work` unless its `result` exists, while the other ranks wait."""
        if self.rank == 0 and not self.validates and not result.exists():
            work()
        self.wait()


def _require_same(path: Path, arrays: Arrays) -> None:
    for name, expected in arrays.items():
        found = read_array(path, name)
        slack = 1e-3 if expected.dtype.kind == "f" else 0  # Embeddings vary with the device.
        if found.shape != expected.shape or not np.allclose(found, expected, rtol=0, atol=slack):
            raise UsageError(f"{path}: {name} comes out differently now.")


def pin(folder: Path, settings: dict[str, Any]) -> None:
    """Blocks that were made with other settings must never be continued."""
    path = folder / _PINNED
    if not path.exists():
        if folder.is_dir() and any(not name.startswith(".") for name in os.listdir(folder)):
            raise UsageError(f"{folder} was built by another tool. Build in a new folder.")
        write_atomically(path, json.dumps(settings, indent=2).encode())
    changes = changes_since_pin(folder, settings)
    if changes:
        raise UsageError(
            f"{folder} was begun with other settings: {changes}. Build in a new folder."
        )


def changes_since_pin(folder: Path, settings: dict[str, Any]) -> str:
    """Empty if there are none, or if the folder is megatron-core 0.15's and has no record."""
    path = folder / _PINNED
    if not path.exists():
        return ""
    try:
        stored = dict(json.loads(read_text(path)))
    except (UsageError, ValueError, TypeError) as error:
        raise UsageError(f"{path} is damaged. Build in a new folder.") from error
    return "; ".join(
        f"{name} was {stored[name]} and is {value}"
        for name, value in settings.items()
        if stored.get(name, value) != value
    )
