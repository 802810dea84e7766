"""Callbacks that end a run early, or see it past the steps that it skips."""

import math
from typing import Any

import torch.distributed as dist
from megatron.core.optimizer import ChainedOptimizer
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.config import PretrainConfigContainer

from megatron_ext.arguments.run_options import RetentionOptions
from megatron_ext.errors import SharedUsageError, print_notices
from megatron_ext.training.validation import Scores


def _tell(notice: str) -> None:
    if dist.get_rank() == 0:
        print_notices([notice])


class Patience(Callback):
    def __init__(
        self, config: PretrainConfigContainer, limit: int, goal: RetentionOptions, scores: Scores
    ) -> None:
        self.config, self.limit, self.goal, self.scores = config, limit, goal, scores
        self.best: float | None = None
        self.stale, self.is_training = 0, False

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self.goal.validation_metric, "best": self.best, "stale": self.stale}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["metric"] == self.goal.validation_metric:
            self.best, self.stale = state["best"], state["stale"]

    def on_train_start(self, context: CallbackContext) -> None:
        self.is_training = True
        self._stop_if_spent(context)

    def on_train_end(self, context: CallbackContext) -> None:
        self.is_training = False

    def on_eval_end(self, context: CallbackContext) -> None:
        if not self.is_training:
            return
        score, rank_of = self.scores.latest[self.goal.validation_metric], self.goal.rank_of
        if rank_of(score) < (math.inf if self.best is None else rank_of(self.best)):
            self.best, self.stale = score, 0
        else:
            self.stale += 1
        self._stop_if_spent(context)

    def _stop_if_spent(self, context: CallbackContext) -> None:
        if self.stale >= self.limit:
            # The run then ends as any other does, with a save and a last validation.
            self.config.train.train_iters = step = context.train_state.iteration
            _tell(
                f"stopping at step {step}: {self.goal.validation_metric} has not beaten "
                f"{self.best} in {self.stale} validations."
            )


class SkippedSteps(Callback):
    def __init__(self, config: PretrainConfigContainer) -> None:
        self.config, self.threshold = config, config.optimizer.grad_norm_skip_threshold

    def on_train_start(self, context: CallbackContext) -> None:
        if self.threshold < math.inf and not isinstance(context.optimizer, ChainedOptimizer):
            raise SharedUsageError("this optimizer cannot follow --grad-norm-skip-threshold.")

    def on_train_step_end(self, context: CallbackContext) -> None:
        if context.skipped_iter and (context.grad_norm or 0) > self.threshold:
            _tell(
                f"step {context.train_state.iteration + 1} made no update: its gradient norm of "
                f"{context.grad_norm:.4g} is above {self.threshold:g}."
            )

    def on_train_end(self, context: CallbackContext) -> None:
        if context.train_state.iteration in self.config.train.iterations_to_skip:
            # Upstream saves nothing in a skipped step, and then takes the last one for saved.
            self.config.checkpoint.save_interval = None
