"""One process of a rehearsal. The server that they are forked from imports this module once."""

import os
from pathlib import Path

from megatron_ext.compat.imports import import_megatron
from megatron_ext.errors import reporting_mistakes

import_megatron(["--device=cpu"])

from megatron_ext.arguments.parsing import read_command  # noqa: E402
from megatron_ext.toolkit.local_ranks import make_local_rank  # noqa: E402
from megatron_ext.training.run import train  # noqa: E402

IMPORTED_LATE = ["torch._dynamo", "megatron.core.tokenizers.text"]


def run_rank(rank: int, world_size: int, words: list[str], log: Path) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    make_local_rank(rank, world_size)
    # A toy takes no GPU, and reports to none of the services that the real job would.
    for name in ("MEGATRON_OTEL_ENABLED", "NEMO_LENS_ENABLED"):
        os.environ.pop(name, None)
    os.environ.update(CUDA_VISIBLE_DEVICES="", WANDB_MODE="disabled", OTEL_SDK_DISABLED="true")
    with reporting_mistakes():
        train(read_command(words))
