"""What a run tells its user: a summary before the first step, and its pace on each log line."""

import textwrap
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.config import PretrainConfigContainer

import megatron_ext
from megatron_ext.arguments.command import Command
from megatron_ext.data.blends import prefixes_of
from megatron_ext.errors import print_notices

MEAN_LENGTH = "mean_sample_length"
"""Its key in `user_state`, for a run whose samples are shorter than --seq-length."""

_WIDTH = 110
_LABEL_WIDTH = 12
_MOST_LINES = {"data": 3, "flags": 18}


def print_once(notice: str) -> None:
    """For a note that every rank comes to."""
    if dist.get_rank() == 0:
        print_notices([notice])


class Summary(Callback):
    def __init__(self, command: Command, config: PretrainConfigContainer, **rows: str) -> None:
        self.config = config
        self.rows = rows
        self.verbose = command.args.verbose
        self.flags = [
            str(setting) for dest, setting in command.settings.items() if command.changed(dest)
        ]

    def on_data_init_start(self, context: CallbackContext) -> None:
        parameters = count_parameters(context.model)
        if dist.get_rank() != 0:
            return
        config, model = self.config, self.config.model.transformer
        rows = {
            "device": self.rows["device"],
            "kernels": self.rows["kernels"],
            "layout": _layout(config),
            "model": f"{parameters:,} parameters, {model.num_layers} layers, hidden size "
            f"{model.hidden_size}, vocabulary {config.model.vocab_size}, "
            f"{str(model.params_dtype).removeprefix('torch.')}",
            "data": self.rows.get("data") or _data(config),
            "steps": f"{context.train_state.iteration} to {config.train.train_iters}, each of "
            f"{config.train.global_batch_size} x {model.max_seq_length_per_sample} tokens",
            # A flag stays on one line with its values.
            "flags": " ".join(flag.replace(" ", "\0") for flag in self.flags),
        }
        print(f"megatron_ext {megatron_ext.__version__}")
        for label, text in rows.items():
            print(self._wrapped(label, text).replace("\0", " "), flush=True)

    def _wrapped(self, label: str, text: str) -> str:
        return textwrap.fill(
            text or "none",
            _WIDTH,
            initial_indent=f"  {label}".ljust(_LABEL_WIDTH),
            subsequent_indent=" " * _LABEL_WIDTH,
            break_long_words=False,
            break_on_hyphens=False,
            max_lines=None if self.verbose else _MOST_LINES.get(label),
            placeholder=" ... (--verbose shows all)",
        )


class Pace(Callback):
    def __init__(self, config: PretrainConfigContainer) -> None:
        self.config = config
        self.last_line: tuple[int, float] | None = None
        self.has_started = False

    def on_train_start(self, context: CallbackContext) -> None:
        self.has_started = True

    def on_log(self, context: CallbackContext) -> None:
        seconds = context.elapsed_time_per_iteration
        longest = self.config.model.transformer.max_seq_length_per_sample
        tokens = context.batch_size * context.user_state.get(MEAN_LENGTH, longest)
        step = context.train_state.iteration
        now = time.monotonic()
        pace = seconds
        if self.last_line:  # By the clock: without the first step's compilation, with validation.
            pace = (now - self.last_line[1]) / (step - self.last_line[0])
        self.last_line = step, now
        left = timedelta(seconds=round(max(0, self.config.train.train_iters - step) * pace))
        context.log_fragments.append(f" tokens per second: {tokens / seconds:.0f} |")
        context.log_fragments.append(f" time left: {left} |")


def count_parameters(chunks: list[Any]) -> int:
    """The size of the whole model, with each copy of a replicated weight counted once."""
    state = parallel_state
    count = 0
    for parameter in (parameter for chunk in chunks for parameter in chunk.parameters()):
        if getattr(parameter, "allreduce", True):
            replica = state.get_data_parallel_rank(with_context_parallel=True)
            shard = state.get_tensor_model_parallel_rank()
        else:
            replica = state.get_expert_data_parallel_rank()
            shard = state.get_expert_tensor_parallel_rank()
        is_copy = shard > 0 and not getattr(parameter, "tensor_model_parallel", False)
        if replica == 0 and not is_copy and not getattr(parameter, "shared", False):
            count += parameter.numel()
    total = torch.tensor(count, device=next(chunks[0].parameters()).device)
    dist.all_reduce(total)
    return int(total)


def _layout(config: PretrainConfigContainer) -> str:
    model = config.model.transformer
    sizes = {
        "tensor": model.tensor_model_parallel_size,
        "pipeline": model.pipeline_model_parallel_size,
        "context": model.context_parallel_size,
        "data": parallel_state.get_data_parallel_world_size(),
    }
    processes = dist.get_world_size()
    parts = [" x ".join(f"{name} {size}" for name, size in sizes.items())]
    if model.expert_model_parallel_size > 1:
        parts.append(f"expert {model.expert_model_parallel_size}")
    if model.virtual_pipeline_model_parallel_size:
        parts.append(f"{model.virtual_pipeline_model_parallel_size} virtual stages")
    if model.sequence_parallel:
        parts.append("sequence parallel")
    plural = "es" if processes > 1 else ""
    return f"{processes} process{plural} over {dist.get_backend()}: {', '.join(parts)}"


def _data(config: PretrainConfigContainer) -> str:
    dataset = config.data.dataset
    prefixes = prefixes_of(dataset)
    split = f", split {dataset.split}" if dataset.blend else ""
    return f"{config.tokenizer.tokenizer_type}{split}: {' '.join(prefixes) or 'mock data'}"
