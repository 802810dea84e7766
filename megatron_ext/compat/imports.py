"""The first import of Megatron, which decides for good which libraries it will use."""

import gc
import importlib
import itertools
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from megatron_ext.errors import UsageError

# Megatron picks their optimizers and norms whenever they import, even for tensors on a CPU.
_GPU_LIBRARIES = ("transformer_engine", "apex")


def import_megatron(argv: Sequence[str] = ()) -> None:
    """Import `megatron.training`, quietly unless `argv` has `--verbose`."""
    if "megatron.training.training" in sys.modules:
        return
    from megatron_ext.compat import devices

    asks_for_cpu = "--device=cpu" in argv or ("--device", "cpu") in itertools.pairwise(argv)
    with ExitStack() as stack:
        if gc.isenabled():  # Searching these modules for garbage, now and at exit, takes seconds.
            gc.disable()
            stack.callback(gc.enable)
            stack.callback(gc.freeze)
        if "--verbose" not in argv:
            stack.enter_context(_silence())
        if asks_for_cpu or devices.gpu_count() == 0 or devices.unusable_reason():
            stack.enter_context(_hidden(_GPU_LIBRARIES))
        try:
            importlib.import_module("megatron.training.training")
        except (RuntimeError, OSError) as error:
            if "transformer" not in str(error).lower():
                raise
            raise UsageError(
                f"Transformer Engine is installed but does not load: {error}\n"
                "Reinstall it as docs/hardware.md describes, or uninstall it."
            ) from error
    for library in ("httpx", "httpx2", "faiss"):  # Megatron has set every logger to INFO.
        logging.getLogger(library).setLevel(logging.WARNING)


@contextmanager
def _silence() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(record=True):
            yield
    finally:
        logging.disable(level)


@contextmanager
def _hidden(packages: Sequence[str]) -> Iterator[None]:
    unloaded = [name for name in packages if name not in sys.modules]
    for name in unloaded:
        sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        for name in unloaded:
            del sys.modules[name]
