"""Output folders that are either whole or absent."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from megatron_ext.errors import UsageError


def require_unused(folder: Path) -> None:
    if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"{folder} exists, and is never overwritten. Give a new or empty folder.")


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """A folder beside `folder`, which takes its name once the block has succeeded."""
    target = folder.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        draft.mkdir(parents=True)
        yield draft
        draft.rename(target)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"cannot write {folder}: {error}.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
