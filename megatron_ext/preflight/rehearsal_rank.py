"""One process of a rehearsal. The server that they are forked from imports this module once."""

import os
import time
import traceback
from pathlib import Path

from megatron_ext.compat.imports import import_megatron
from megatron_ext.errors import RunFailure, UsageError

import_megatron(["--device=cpu"])

from megatron_ext.arguments.parsing import read_command  # noqa: E402
from megatron_ext.toolkit.local_ranks import make_local_rank  # noqa: E402
from megatron_ext.training.run import train  # noqa: E402

IMPORTED_LATE = ["torch._dynamo", "megatron.core.tokenizers.text"]

# How long a rank that has lost another waits, so that the other can end first and say why.
_SECONDS_FOR_THE_CAUSE = 5


def run_rank(
    rank: int, world_size: int, words: list[str], environment: dict[str, str], log: Path
) -> None:
    """The exception that ends it is also written beside the log, to a file that ends in .error."""
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    os.environ.clear()  # It is the server's, from the first rehearsal of this process.
    os.environ.update(environment)
    make_local_rank(rank, world_size)
    # A toy takes no GPU, and reports to none of the services that the real job would.
    for name in ("MEGATRON_OTEL_ENABLED", "NEMO_LENS_ENABLED"):
        os.environ.pop(name, None)
    os.environ.update(CUDA_VISIBLE_DEVICES="", WANDB_MODE="disabled", OTEL_SDK_DISABLED="true")
    try:
        train(read_command(words))
    except SystemExit:
        raise
    except BaseException as error:  # torch's checkpoints raise one that is no Exception.
        traceback.print_exc()
        log.with_suffix(".error").write_text(_summary(error))
        if isinstance(error, RunFailure):
            time.sleep(_SECONDS_FOR_THE_CAUSE)
        raise SystemExit(1) from None


def _summary(error: BaseException) -> str:
    if isinstance(error, UsageError):
        return "\n".join(error.problems)
    place = traceback.extract_tb(error.__traceback__)[-1]
    text = "".join(traceback.format_exception_only(error)).strip()
    return f"{text}\nat {place.filename}:{place.lineno}: {place.line}"
