"""A full disk, too many open files and Ctrl-C, found under whatever a library has made of them."""

import errno
import os
import re
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from megatron_ext.errors import RunFailure, UsageError

_MOST_OPEN_FILES = 2**20
_MAKE_ROOM = "Make room, or write elsewhere."
# By the system's own words, since libraries in C++ and Rust keep those and drop the number.
_REMEDIES = {
    os.strerror(errno.ENOSPC): _MAKE_ROOM,
    os.strerror(errno.EDQUOT): _MAKE_ROOM,
    os.strerror(errno.EFBIG): "Raise ulimit -f, or write elsewhere.",
    os.strerror(errno.ENFILE): "End other programs on this machine.",
    os.strerror(errno.EMFILE): "Raise the hard limit, ulimit -Hn. A corpus takes up to 12.",
}
# How torch's zip writer and NumPy report a write that the system refused.
_REFUSED_WRITE = re.compile(r"file write failed|unexpected pos \d|\d requested and \d+ written")


def raise_open_file_limit() -> None:
    """The usual soft limit of 1,024 is too low for a large blend, and any process may lift it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS allows less than its hard limit says.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _causes(error: BaseException) -> list[BaseException]:
    """The error, and all that led to it."""
    found = [error]
    for each in found:
        inner = [each.__cause__ or each.__context__]
        if type(each).__name__ == "CheckpointException":  # torch's holds each rank's error.
            inner += [failure for failure, _ in vars(each)["_failures"].values()]
        found += [cause for cause in inner if cause is not None and cause not in found]
    return found


def shortage(error: BaseException) -> str | None:
    """What the machine has run out of, and the way out, if that is what `error` comes down to."""
    # A user's mistake can quote any text.
    texts = [f"{each} {each.args}" for each in _causes(error) if not isinstance(each, UsageError)]
    for reason, remedy in _REMEDIES.items():
        if any(reason in text for text in texts):
            return f"{reason}. {remedy}"
    if any(map(_REFUSED_WRITE.search, texts)):
        return f"the disk refused a write. {_MAKE_ROOM}"
    return None


@contextmanager
def writing(what: object) -> Iterator[None]:
    """Names what was being written, which the error of a failed write does not."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        if reason := shortage(error):
            raise RunFailure(f"cannot write {what}: {reason}") from error
        # safetensors has a class of its own, which files/ may not import.
        if isinstance(error, OSError) or type(error).__name__ == "SafetensorError":
            raise UsageError(f"cannot write {what}: {error}.") from error
        raise


@contextmanager
def explaining_failures(hint: Callable[[], str] = str) -> Iterator[None]:
    """A shortage leaves as a `RunFailure`, and Ctrl-C as a `KeyboardInterrupt` with a note."""
    try:
        yield
    except SystemExit:
        raise
    except BaseException as error:
        causes = _causes(error)
        for cause in causes:
            if isinstance(cause, KeyboardInterrupt):
                if hint():
                    cause.add_note(hint())
                raise cause from None
        reason = shortage(error)
        if not reason or isinstance(error, RunFailure):
            raise
        if isinstance(error, UsageError):  # It has its words, but is no mistake.
            raise RunFailure(*error.problems) from error
        files = [each.filename for each in causes if isinstance(each, OSError) and each.filename]
        place = f"{files[0]}: " if files else ""
        raise RunFailure(f"{place}{reason} {hint()}".strip()) from error
