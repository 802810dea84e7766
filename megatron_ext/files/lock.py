"""One job at a time in a folder."""

import errno
import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_ext.errors import UsageError


@contextmanager
def only_writer(folder: str, notices: list[str]) -> Iterator[None]:
    """The system drops the lock when its process ends, however it ends, and no fork inherits it."""
    path = Path(folder, ".lock")
    try:
        os.makedirs(folder, exist_ok=True)
        file = path.open("a+b", buffering=0)
    except OSError as error:
        raise UsageError(f"--save {folder}: cannot open {path}: {error.strerror}.") from error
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
                    f"--save {folder}: {holder} is writing there. Stop it, or use another folder."
                ) from error
            notices.append(f"cannot lock {folder} against a second job: {error.strerror}.")
        yield
