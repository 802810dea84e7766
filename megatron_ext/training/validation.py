"""Validation: whether there is any, its results on every rank, and stopping when they stall."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.config import PretrainConfigContainer

from megatron_ext.arguments.run_options import RetentionOptions
from megatron_ext.errors import SharedUsageError
from megatron_ext.feature import Feature
from megatron_ext.training.report import print_once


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
        scores = self.latest if step == self.step else {}
        return {name: score for name, score in scores.items() if math.isfinite(score)}  # For JSON.


class Patience(Callback):
    """Ends the run once validation has stopped getting better."""

    def __init__(
        self, config: PretrainConfigContainer, limit: int, goal: RetentionOptions, scores: Scores
    ) -> None:
        self.config = config
        self.limit = limit
        self.goal = goal
        self.scores = scores
        self.best: float | None = None
        self.stale = 0
        self.is_training = False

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
        score = self.scores.latest[self.goal.validation_metric]
        rank_of = self.goal.rank_of
        if rank_of(score) < (math.inf if self.best is None else rank_of(self.best)):
            self.best, self.stale = score, 0
        else:
            self.stale += 1
        self._stop_if_spent(context)

    def _stop_if_spent(self, context: CallbackContext) -> None:
        if self.stale >= self.limit:
            # The run then ends as any other does, with a save and a last validation.
            self.config.train.train_iters = step = context.train_state.iteration
            print_once(
                f"stopping at step {step}: {self.goal.validation_metric} has not beaten "
                f"{self.best} in {self.stale} validations."
            )


class ValidationGuard(Callback):
    """Upstream validates whether or not it has data to do it on, and crashes if it has none."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.has_data = False

    def watching(self, provider: Callable[..., Any], features: list[Feature]) -> Callable[..., Any]:
        @functools.wraps(provider)
        def provide(*args: Any, **kwargs: Any) -> Any:
            datasets = provider(*args, **kwargs)
            for feature in features:
                datasets = feature.around_datasets(datasets)
            self.has_data |= datasets[1] is not None
            return datasets

        return provide

    def on_train_start(self, context: CallbackContext) -> None:
        # Only some ranks build datasets.
        anyone_has_data = torch.tensor(int(self.has_data), device=self.device)
        dist.all_reduce(anyone_has_data)
        if context.train_state.do_valid and not anyone_has_data:
            context.train_state.do_valid = False
            print_once("there is no validation data, so there will be no validation.")
