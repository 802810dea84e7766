"""Upstream trusts an index cache whose files exist. We look at them first, and seal them after."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tokenize import TokenError

import numpy as np
import torch.distributed as dist

from megatron_ext.data.corpus import index_fingerprint
from megatron_ext.errors import RunFailure, UsageError, print_notices
from megatron_ext.files.atomic import write_atomically

HOW_TO_BUILD = (
    "Build it by starting once without --dataloader-fast-cache-load and "
    "--dataloader-defer-npy-index-mmap."
)


@contextmanager
def verified(stem: Path, arrays: str, only_loads: bool) -> Iterator[None]:
    """Inside, upstream loads or builds the `arrays`, whose files' names begin with `stem`."""
    if dist.is_initialized() and dist.get_rank() > 0:  # These wait for rank 0, and only read.
        yield
        return
    files = [Path(f"{stem}-{name}.npy") for name in arrays.split()]
    seal = Path(f"{stem}-seal-v1.txt")  # Each file's fingerprint, as it was built.
    try:
        if all(path.exists() for path in files) and (damaged := _first_damaged(files, seal)):
            if only_loads:
                raise UsageError(f"the index {damaged} is damaged. {HOW_TO_BUILD}")
            print_notices([f"the index {damaged} is damaged, and is built again."])
            for path in [*files, seal]:  # Not overwritten, since another job may have them mapped.
                path.unlink(missing_ok=True)
        yield
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise UsageError(
                f"the index cache {stem.parent}: {error.strerror}. Choose another folder with "
                "--data-cache-path."
            ) from error
        error.filename = stem.parent  # That of a failed write is empty.
        raise
    with suppress(OSError):  # A cache can be read-only.
        if seal.exists():
            return
        if not (cut := _first_damaged(files, seal)):
            write_atomically(seal, "\n".join(map(index_fingerprint, files)).encode())
        elif dist.is_initialized() and dist.get_world_size() > 1:  # One rank has it in memory.
            raise RunFailure(f"cannot write {cut}: the disk refused its end. Make room.")


def _first_damaged(files: list[Path], seal: Path) -> Path | None:
    for path in files:
        try:
            np.lib.format.open_memmap(path, "r")
        except (ValueError, SyntaxError, TokenError):  # It is cut short, or its header is garbled.
            return path
        if seal.exists() and index_fingerprint(path).encode() not in seal.read_bytes():
            return path
    return None
