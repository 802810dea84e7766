"""Checking a command patches Megatron and the environment, so it has a process of its own."""

import importlib
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from megatron_ext.compat.imports import import_megatron
from megatron_ext.errors import UsageError
from megatron_ext.files.failures import explaining_failures
from megatron_ext.ui import children

_JUDGING = "megatron_ext.ui.setup.judging"


class Checker:
    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self.pool = ProcessPoolExecutor(1, children.CONTEXT, initializer=_set_up)
        self.pool.submit(int)  # Now, so that it imports Megatron while the page loads.

    def restart(self) -> None:
        self.pool.shutdown(wait=False)
        self._start()

    def call(self, function: str, *arguments: Any) -> Any:
        """Call a function of `judging.py`."""
        try:
            return self.pool.submit(_call, function, *arguments).result()
        except BrokenProcessPool as error:
            self.restart()
            raise UsageError("the check has crashed: its process has ended.") from error
        except UsageError:
            raise
        except Exception as error:  # A fault of ours. The page must not be left "checking".
            traceback.print_exc()
            raise UsageError(f"the check has crashed: {error!r}.") from error


def _set_up() -> None:
    children.end_with_the_server()
    import_megatron(["--device=cpu"])  # Before anything else imports it.
    importlib.import_module(_JUDGING)


def _call(function: str, *arguments: Any) -> Any:
    with explaining_failures():
        return getattr(importlib.import_module(_JUDGING), function)(*arguments)
