"""Upstream's offline distillation, without its background writer and in any precision."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.config import PretrainConfigContainer
from megatron.training.distillation import get_logits_saver, utils
from megatron.training.global_vars import get_run_config

from megatron_ext.checkpoints.folders import TRACKER
from megatron_ext.errors import require
from megatron_ext.files.atomic import write_atomically

_RECORD = "megatron_ext.json"


def distillation_problems(config: PretrainConfigContainer) -> Iterator[str]:
    """Upstream finds these only in mid-step."""
    require("zstandard", "distillation", "formats")
    student = config.offline_distillation.student_load
    if student is None or student.ignore_errors or "://" in student.directory:
        return
    folder = student.directory
    if not (stored := utils.peek_first_logprobs_metadata(folder)):
        yield f"--logits-load-dir {folder} holds no outputs of a teacher."
        return
    ours, theirs = utils.compute_dataset_hash(config)[1], stored.get("identifiers", {})
    changes = [
        f"{name} is {theirs.get(name)} there and {value} here"
        for name, value in ours.items()
        if str(theirs.get(name)) != str(value)
    ]
    if utils.compute_dataset_hash(config)[0] != stored.get("hash") and not student.ignore_hash:
        yield f"the teacher in {folder} saw other samples: {'; '.join(changes)}."
    if not student.ignore_hash:
        yield from _other_samples(Path(folder), config)
    names = (re.search(r"(\d+)\.tar$", path.name) for path in Path(folder).glob("*.tar"))
    if (reach := max((int(name[1]) for name in names if name), default=0)) < ours["train_samples"]:
        is_by_sample = stored.get("saver", {}).get("format_version", 1) > 1
        if is_by_sample:
            yield f"{folder} covers only {reach:,} of {ours['train_samples']:,} samples."


def _samples(config: PretrainConfigContainer) -> dict[str, Any]:
    """What decides the samples, but is not in upstream's hash of them."""
    dataset = config.data.dataset
    return {"version": 1, "--seq-length": dataset.sequence_length, "--split": dataset.split}


def _other_samples(folder: Path, config: PretrainConfigContainer) -> Iterator[str]:
    with suppress(OSError, ValueError):  # Megatron's own teachers leave no such file.
        theirs, ours = json.loads((folder / _RECORD).read_bytes()), _samples(config)
        for flag in (flag for flag in ours if flag in theirs and theirs[flag] != ours[flag]):
            yield f"the teacher in {folder} had {flag} {theirs[flag]}, not {ours[flag]}."


def save_with_logits(save: Callable[..., None], step: int, /, *args: Any, **options: Any) -> None:
    """In place of `save`. The outputs come first, since a restart goes on after the saved step."""
    if saver := get_logits_saver():
        saver._write_batched_tar(*saver.take_pending_data())
    dist.barrier()
    config = get_run_config()
    folder = config.offline_distillation.teacher_save.directory
    if dist.get_rank() == 0 and "://" not in folder:
        write_atomically(Path(folder, _RECORD), json.dumps(_samples(config)).encode())
    if not config.train.freeze_all_layers:
        save(step, *args, **options)
    elif dist.get_rank() == 0:
        write_atomically(Path(config.checkpoint.save, TRACKER), str(step).encode())


class UnharmedLogits(Callback):
    """The cross-entropy overwrites fp32 logits, and the student's KL term reads them afterwards."""

    def on_train_start(self, context: CallbackContext) -> None:
        if head := getattr(unwrap_model(context.model)[-1], "output_layer", None):
            head.register_forward_hook(_copied)


def _copied(module: torch.nn.Module, inputs: Any, result: tuple) -> tuple:
    logits, *rest = result
    return (logits.clone() if logits.dtype == torch.float32 else logits), *rest
