"""The options that keep a long run safe. Each field is one flag, and its docstring is its help."""

import math
from dataclasses import dataclass
from typing import Literal

from megatron_ext.arguments.options import Options, flag


@dataclass
class RetentionOptions(Options):
    """Which checkpoints stay. The newest always does, and so does any of another run."""

    keep_last_checkpoints: int | None = None
    """Keep this many of the newest."""

    keep_best_checkpoints: int | None = None
    """Keep this many with the best --validation-metric."""

    validation_metric: str = "lm loss"
    """What --keep-best-checkpoints and --patience go by: a name from the validation line."""

    validation_goal: Literal["min", "max"] = "min"
    """Whether lower or higher is better."""

    def rank_of(self, score: float) -> float:
        """Lower is better."""
        if math.isnan(score):
            return math.inf
        return score if self.validation_goal == "min" else -score


@dataclass
class GuardOptions(Options):
    """When a run skips a step, or stops."""

    train_epochs: float | None = None
    """The run's length, in passes over the training data."""

    patience: int | None = None
    """Stop after this many validations in a row that do not beat the best."""

    grad_norm_skip_threshold: float = math.inf
    """Make no update in a step whose gradient norm, before clipping, is above this."""

    skip_batches: list[str] | None = flag(None, metavar="A-B")
    """Steps whose data is passed over, as numbers or as ranges with both ends."""

    heartbeat_timeout: float | None = None
    """Print every rank's stack and exit once no step has completed for this many seconds."""


@dataclass
class RecordOptions(Options):
    """The record of a run's metrics."""

    metrics_file: str | None = None
    """By default, metrics.jsonl in --save or else in --tensorboard-dir."""

    peak_tflops: float | None = None
    """One device's peak rate, for MFU. It is known for NVIDIA's A100, H100, H200 and B200."""


@dataclass
class PlotOptions(Options):
    """The runs to draw."""

    runs: list[str] | None = None
    """Folders that hold a metrics.jsonl, or such files."""

    output: str = "metrics.png"
    """The picture to write. .svg and .pdf work too."""
