"""Records a run's metrics at each log line and each validation."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer_param_scheduler import get_canonical_lr_for_logging
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.config import PretrainConfigContainer

from megatron_ext.errors import print_notices
from megatron_ext.files import metrics as metrics_file
from megatron_ext.files.metrics import Record
from megatron_ext.training.report import MEAN_LENGTH

MORE_METRICS = "more_metrics"  # In `user_state`: a feature's numbers for the next `train` record.

# NVIDIA's figures for dense bf16 and fp16. The first name that fits counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "GB200": 2500,
    "GH200": 989,
    "A100": 312,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
}


def known_peak(config: PretrainConfigContainer, device: str) -> float | None:
    model = config.model.transformer
    if device != "cuda" or not (model.bf16 or model.fp16):
        return None
    return peak_of(torch.cuda.get_device_name())


def peak_of(gpu_name: str) -> float | None:
    """Whole words count: an RTX A1000 is no A100."""
    words = set(re.split(r"[ -]", gpu_name))
    fitting = (peak for known, peak in _PEAK_TFLOPS.items() if words >= set(known.split()))
    return next(fitting, None)


class Metrics(Callback):
    """For the last rank, which has the loss. Its rates leave out validation and saving."""

    def __init__(
        self, recorders: list[Callable[[Record], None]], length: int, peak_tflops: float | None
    ) -> None:
        self.recorders = recorders
        self.length = length
        self.peak_tflops = peak_tflops

    def on_train_start(self, context: CallbackContext) -> None:
        self._write("start", context, {"version": metrics_file.VERSION})
        self._reset(context)

    def _reset(self, context: CallbackContext) -> None:
        self.sums: dict[str, Any] = {}
        self.steps, self.seconds = 0, 0.0
        self.flops_before = context.train_state.num_floating_point_operations_so_far
        self.samples_before = _trained_samples(context)

    def on_train_step_start(self, context: CallbackContext) -> None:
        self.step_began = time.perf_counter()

    def on_train_step_end(self, context: CallbackContext) -> None:
        self.seconds += time.perf_counter() - self.step_began
        self.steps += 1
        for name, value in context.loss_dict.items():  # Left on the device until they are written.
            self.sums[name] = self.sums.get(name, 0) + value.detach()

    def on_log(self, context: CallbackContext) -> None:
        if not self.steps:
            return
        state = context.train_state
        length = context.user_state.get(MEAN_LENGTH, self.length)
        flops = state.num_floating_point_operations_so_far - self.flops_before
        flops *= length / self.length
        tflops = flops / self.seconds / dist.get_world_size() / 1e12
        tokens = (_trained_samples(context) - self.samples_before) * length
        values = _named({name: float(total) / self.steps for name, total in self.sums.items()})
        values |= {
            "learning_rate": _number(get_canonical_lr_for_logging(context.optimizer.param_groups)),
            "grad_norm": _number(context.grad_norm),
            "tokens": round(state.consumed_train_samples * length),
            "tokens_per_second": tokens / self.seconds,
            "tflops_per_device": tflops,
        }
        if self.peak_tflops:
            values["mfu"] = tflops / self.peak_tflops
        self._write("train", context, values | context.user_state.pop(MORE_METRICS, {}))
        self._reset(context)

    on_train_end = on_log

    def on_eval_end(self, context: CallbackContext) -> None:
        self._write("validation", context, _named(context.total_loss_dict))

    def on_test_end(self, context: CallbackContext) -> None:
        self._write("test", context, _named(context.total_loss_dict))

    def _write(self, event: str, context: CallbackContext, values: dict[str, Any]) -> None:
        record = {"event": event, "step": context.train_state.iteration, **values}
        for recorder in self.recorders:
            recorder(record | {"time": round(time.time(), 3)})


@dataclass
class MetricsFile:
    path: Path
    has_failed: bool = False

    def __call__(self, record: Record) -> None:
        try:
            metrics_file.append(self.path, record)
        except OSError as error:  # No reason to give up the steps since the last save.
            if not self.has_failed:
                print_notices([f"cannot write {self.path}: {error.strerror}. Training goes on."])
            self.has_failed = True


def _trained_samples(context: CallbackContext) -> int:
    return context.train_state.consumed_train_samples - context.train_state.skipped_train_samples


def _number(value: Any) -> float | None:
    return None if value is None else float(value)


def _named(losses: dict[str, Any]) -> dict[str, Any]:
    return {"loss" if name == "lm loss" else name: float(v) for name, v in losses.items()}
