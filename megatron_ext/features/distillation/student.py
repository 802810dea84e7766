"""The run that learns from stored outputs, and stops before it pairs them with other samples."""

import functools
from pathlib import Path
from typing import Any

import torch
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_train_state

from megatron_ext.errors import UsageError, reporting_mistakes
from megatron_ext.features.distillation.digests import SampleWatcher
from megatron_ext.features.distillation.shards import Digests, Shards


class Student(Callback):
    """Sees to it that the KL term has its logits and its samples, and is part of the loss."""

    def __init__(self, folder: Path | None) -> None:
        """Without the teacher's `folder`, the samples are not compared."""
        self.folder = folder

    @functools.cached_property
    def shards(self) -> Shards:
        """Only the ranks of the last stage get to read them."""
        assert self.folder
        return Shards(self.folder)

    def on_train_start(self, context: CallbackContext) -> None:
        # The cross-entropy overwrites fp32 logits, and the KL term reads them afterwards.
        if head := getattr(unwrap_model(context.model)[-1], "output_layer", None):
            head.register_forward_hook(_copied)
        if self.folder:
            SampleWatcher(context, self._compare)

    def _compare(self, digests: Digests) -> None:
        """No rank can make this step's update once one has stopped here."""
        with reporting_mistakes():  # Here, since a script has nothing that would.
            for sample, digest in digests.items():
                if self.shards.digest(sample) not in (None, digest):
                    raise UsageError(
                        f"the teacher in {self.folder} saw other samples: sample "
                        f"{sample:,} differs, so step {get_train_state().iteration + 1} was not "
                        "made. Give the student the teacher's data, tokenizer and order, or run a "
                        "teacher on the student's."
                    )

    def on_train_step_end(self, context: CallbackContext) -> None:
        if context.loss_dict and "logits distillation loss" not in context.loss_dict:
            with reporting_mistakes():
                raise UsageError(
                    "--logits-load-dir has no effect with this loss function. Use that of "
                    "megatron.training.losses.build_loss_func."
                )


def _copied(module: torch.nn.Module, inputs: Any, result: tuple) -> tuple:
    logits, *rest = result
    return (logits.clone() if logits.dtype == torch.float32 else logits), *rest
