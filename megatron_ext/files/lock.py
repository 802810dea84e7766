"""One job at a time in a folder, since two would overwrite each other's files."""

import errno
import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_ext.errors import UsageError


@contextmanager
def only_writer(folder: str, notices: list[str], flag: str = "--save") -> Iterator[None]:
    """The system drops the lock when its process ends, however it ends, and no fork inherits it."""
    path = Path(folder, ".lock")
    try:
        os.makedirs(folder, exist_ok=True)
        file = path.open("a+b", buffering=0)
    except OSError as error:
        raise UsageError(f"{flag}: cannot open {path}: {error.strerror}.") from error
    with file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                file.seek(0)
                holder = file.read(200).decode(errors="replace") or "another process"
                raise UsageError(
                    f"{flag}: {holder} is writing in {folder}. Stop it, or write elsewhere."
                ) from error
            # Some cluster file systems have no locks.
            notices.append(f"cannot lock {folder} against a second job: {error.strerror}.")
        yield
