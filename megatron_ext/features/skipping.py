"""Steps that make no update: those that the user names, and those with too large a gradient."""

import math
import re
from dataclasses import dataclass

from megatron.core.optimizer import ChainedOptimizer
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.config import PretrainConfigContainer

from megatron_ext.arguments.options import InToy, Options, option
from megatron_ext.errors import SharedUsageError, UsageError, collecting
from megatron_ext.feature import Feature
from megatron_ext.training.report import print_once
from megatron_ext.training.run import Run

_MOST_SKIPPED = 10**6


@dataclass
class SkippingOptions(Options):
    """When a run skips a step."""

    grad_norm_skip_threshold: float = option(math.inf, above=0, at_most=math.inf)
    """Make no update in a step whose gradient norm, before clipping, is above this."""

    skip_batches: list[str] | None = option(None, toy=InToy.DROPPED, metavar="A-B")
    """Steps whose data is passed over, as numbers or as ranges with both ends."""


class Skipping(Feature):
    name = "skipping"
    options = SkippingOptions
    switch = "skip_batches"

    def is_on(self) -> bool:
        args = self.args
        by_upstreams_flags = args.iterations_to_skip or args.result_rejected_tracker_filename
        has_threshold = args.grad_norm_skip_threshold < math.inf
        return bool(args.skip_batches or by_upstreams_flags or has_threshold)

    def adapt(self) -> None:
        words = [word for value in self.args.skip_batches or [] for word in value.split(",")]
        steps = set(self.args.iterations_to_skip)
        for word in words:
            with collecting(self.command.problems):
                steps.update(_steps(word))
        self.args.iterations_to_skip = sorted(steps)

    def callbacks(self, run: Run) -> dict[str, Callback]:
        return {"SkippedSteps": SkippedSteps(run.config)}


def _steps(word: str) -> range:
    if ends := re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", word.strip()):
        first = int(ends[1])
        last = int(ends[2] or first)
        if 1 <= first <= last < first + _MOST_SKIPPED:
            return range(first, last + 1)
    raise UsageError(f"--skip-batches {word}: give a step from 1 on, or a range such as 1200-1250.")


class SkippedSteps(Callback):
    def __init__(self, config: PretrainConfigContainer) -> None:
        self.config = config
        self.threshold = config.optimizer.grad_norm_skip_threshold

    def on_train_start(self, context: CallbackContext) -> None:
        if self.threshold < math.inf and not isinstance(context.optimizer, ChainedOptimizer):
            raise SharedUsageError("this optimizer cannot follow --grad-norm-skip-threshold.")

    def on_train_step_end(self, context: CallbackContext) -> None:
        if context.skipped_iter and (context.grad_norm or 0) > self.threshold:
            print_once(
                f"step {context.train_state.iteration + 1} made no update: its gradient norm of "
                f"{context.grad_norm:.4g} is above {self.threshold:g}."
            )

    def on_train_end(self, context: CallbackContext) -> None:
        if context.train_state.iteration in self.config.train.iterations_to_skip:
            # Upstream saves nothing in a skipped step, and then takes the last one for saved.
            self.config.checkpoint.save_interval = None
