"""The patch that lets other trackers hear what Megatron tells TensorBoard."""

from collections.abc import Callable
from typing import Any

from megatron_ext.compat.patch import Patch


def with_writer(replace: Callable[[Any], Any]) -> Patch:
    return Patch(
        "tracked-writer",
        "Most metrics go only to TensorBoard's writer, or to W&B only if there is such a writer.",
        "megatron.training.global_vars:_GLOBAL_TENSORBOARD_WRITER",
        replace,
    )
