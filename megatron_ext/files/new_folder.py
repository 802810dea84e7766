"""A command's output folder, which is whole or absent and never takes another's place."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_ext.errors import UsageError
from megatron_ext.files.atomic import draft_of, sync
from megatron_ext.files.failures import writing


def require_unused(folder: Path) -> None:
    is_empty = folder.is_dir() and not any(folder.iterdir())
    if os.path.lexists(folder) and not is_empty:
        raise UsageError(f"{folder} exists, and is never overwritten. Give a new or empty folder.")


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Yields a draft folder to fill, which then takes the name of `folder`."""
    target = folder.resolve()
    draft = draft_of(target)
    try:
        with writing(folder):
            draft.mkdir(parents=True)
            yield draft
            for path in [*draft.rglob("*"), draft]:
                sync(path)
            draft.rename(target)
            sync(target.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
