"""Mistakes in the files that a command names."""

import os
from collections.abc import Iterator

from megatron.training.config import PretrainConfigContainer

from megatron_ext.arguments.command import Command


def check_files(command: Command, config: PretrainConfigContainer | None) -> Iterator[str]:
    for prefix in command.args.data_path or []:
        if not os.path.exists(prefix + ".bin"):
            yield f"no {prefix}"
