"""The results of validation, on every rank."""

from typing import Any

import torch.distributed as dist
from megatron.training.callbacks import Callback, CallbackContext

from megatron_ext.errors import SharedUsageError


class Scores(Callback):
    """It runs after the callbacks that add metrics to `context.total_loss_dict`."""

    def __init__(self, required: str | None) -> None:
        self.required = required
        self.step: int | None = None
        self.latest: dict[str, float] = {}

    def on_train_start(self, context: CallbackContext) -> None:
        if self.required and not context.train_state.do_valid:
            raise SharedUsageError(
                "--patience and --keep-best-checkpoints need validation data, and there is none. "
                "Check --split, or give --valid-data-path."
            )

    def on_eval_end(self, context: CallbackContext) -> None:
        found: list[Any] = [{name: float(v) for name, v in context.total_loss_dict.items()}]
        dist.broadcast_object_list(found, dist.get_world_size() - 1)  # It has the last stage.
        self.step, self.latest = context.train_state.iteration, found[0]
        if self.required and self.required not in self.latest:
            raise SharedUsageError(
                f"--validation-metric {self.required}: choose from {', '.join(self.latest)}."
            )

    def at(self, step: int) -> dict[str, float]:
        return self.latest if step == self.step else {}
