"""Failures of a run's machines, told apart from faults of the code. It is always on."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_tb

import torch.distributed as dist
from megatron.training.callbacks import Callback
from megatron.training.global_vars import get_tensorboard_writer

from megatron_ext.errors import RunFailure
from megatron_ext.feature import Feature
from megatron_ext.files.failures import explaining_failures, raise_open_file_limit
from megatron_ext.training.run import Run

_LOST_CONTACT = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Timed out waiting|Broken pipe|Read error"
    r"|remote process exited|Application timeout"
)


class MachineFailures(Feature):
    name = "failures of the machines"

    def is_on(self) -> bool:
        return True

    def adapt(self) -> None:
        raise_open_file_limit()

    def callbacks(self, run: Run) -> dict[str, Callback]:
        hint = run.saver.resume_hint
        run.stack.enter_context(explaining_lost_ranks(hint))
        run.stack.enter_context(explaining_failures(hint))
        if folder := run.config.logger.tensorboard_dir:
            run.stack.enter_context(_watching_tensorboard(folder))
        return {}


@contextmanager
def explaining_lost_ranks(resume_hint: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (dist.is_initialized() and (found := _LOST_CONTACT.search(str(error)))):
            raise
        raise RunFailure(
            f"lost contact with another rank ({found[0]}). It has died or is stuck: the first "
            f"error of the job is elsewhere. {resume_hint()}"
        ) from error


@contextmanager
def _watching_tensorboard(folder: str) -> Iterator[None]:
    """Its thread prints a failed write's traceback, and every later call raises that again."""
    print_traceback = threading.excepthook

    def on_failure(failure: threading.ExceptHookArgs) -> None:
        is_writer = type(failure.thread).__module__.startswith("tensorboard")
        if not (is_writer and isinstance(failure.exc_value, OSError)):
            print_traceback(failure)

    threading.excepthook = on_failure
    try:
        yield
        if writer := get_tensorboard_writer():
            writer.flush()
    except OSError as error:
        if _is_from_tensorboard(error):
            error.filename = folder
            _abandon_tensorboard()
        raise
    finally:
        threading.excepthook = print_traceback


def _is_from_tensorboard(error: OSError) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return any(name.startswith("tensorboard.") for name in modules)


def _abandon_tensorboard() -> None:
    """Closing its writer would raise the error once more."""
    if writer := get_tensorboard_writer():
        writer.file_writer = writer.all_writers = None
