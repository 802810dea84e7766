"""What has to happen before a command's flags can be parsed."""

import sys
from collections.abc import Sequence

from megatron_ext.compat.imports import import_megatron


def load_megatron_for(argv: Sequence[str]) -> None:
    if "megatron.core" not in sys.modules:
        from megatron_ext.arguments import connections  # It imports torch, which takes a while.

        connections.set_before_cuda_starts(argv)
    import_megatron(argv)
