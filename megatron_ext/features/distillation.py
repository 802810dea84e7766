"""Upstream's offline distillation, without its background writer and in any precision."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.config import PretrainConfigContainer
from megatron.training.distillation import get_logits_saver, utils
from megatron.training.global_vars import get_run_config

from megatron_ext.checkpoints.folders import TRACKER, steps_in
from megatron_ext.errors import UsageError, reporting_mistakes, require
from megatron_ext.feature import Feature, Save
from megatron_ext.files.atomic import write_atomically
from megatron_ext.files.versions import require_known_version
from megatron_ext.job.inputs import Inputs
from megatron_ext.training.run import Run

if TYPE_CHECKING:
    from megatron_ext.preflight.toy import Toy

_RECORD = "megatron_ext.json"
_RECORD_VERSION = 1
_STEPS_IN_A_SHARD = 100


class Distillation(Feature):
    """Its flags are all upstream's."""

    name = "distillation"
    switch = "logits_load_directory"
    has_own_activations = True

    def is_on(self) -> bool:
        return bool(self.args.logits_save_directory or self.args.logits_load_directory)

    def adapt(self) -> None:
        if folder := self.args.logits_save_directory:  # Its outputs stay in memory until a save.
            progress = os.path.join(folder, "progress")
            self.command.set_default(save=progress, save_interval=_STEPS_IN_A_SHARD)

    def problems(self) -> Iterator[str]:
        if self.command.task.packs_documents and self.args.context_parallel_size > 1:
            flag = self.command.flag(self.command.task.switch)
            yield f"distillation on {flag} data does not support --context-parallel-size."

    def open_files(self, inputs: Inputs) -> Iterator[str]:
        args = self.args
        require("zstandard", "distillation", "formats")
        is_teacher = args.logits_save_directory and args.freeze_all_layers
        if is_teacher and args.save and _holds_a_model(Path(args.save)):
            yield (
                f"{self.command.spell('save')} holds a model, whose latest step the teacher's "
                "progress would overwrite. Leave --save out."
            )
        config = inputs.configs.config
        student = config.offline_distillation.student_load
        if student and not student.ignore_errors and "://" not in student.directory:
            yield from _unfit_teacher(config, Path(student.directory), student.ignore_hash)

    def callbacks(self, run: Run) -> dict[str, Callback]:
        return {"Student": Student()} if self.args.logits_load_directory else {}

    def around_save(self, save: Save) -> Save:
        if self.args.logits_save_directory and not self.args.async_save:
            return functools.partial(save_with_logits, save)
        return save

    def shrink(self, toy: Toy) -> None:
        toy.leave_out("logits_save_directory logits_load_directory")


def _holds_a_model(folder: Path) -> bool:
    return bool(steps_in(folder)) or (folder / "release").exists()


def _unfit_teacher(config: PretrainConfigContainer, folder: Path, any_data: bool) -> Iterator[str]:
    """Upstream finds these only in mid-step."""
    stored = utils.peek_first_logprobs_metadata(str(folder))
    if not stored:
        yield f"--logits-load-dir {folder} holds no outputs of a teacher."
        return
    our_hash, ours = utils.compute_dataset_hash(config)
    if not any_data:
        theirs = stored.get("identifiers", {})
        changes = [
            f"{name} is {theirs.get(name)} there and {value} here"
            for name, value in ours.items()
            if str(theirs.get(name)) != str(value)
        ]
        if our_hash != stored.get("hash"):
            yield f"the teacher in {folder} saw other samples: {'; '.join(changes)}."
        yield from _other_samples(folder, config)

    # From upstream's second format on, a shard's name ends in the number of samples so far.
    is_by_sample = stored.get("saver", {}).get("format_version", 1) > 1
    ends = [re.search(r"(\d+)\.tar$", path.name) for path in folder.glob("*.tar")]
    reach = max((int(end[1]) for end in ends if end), default=0)
    if is_by_sample and reach < ours["train_samples"]:
        yield f"{folder} covers only {reach:,} of {ours['train_samples']:,} samples."


def _samples(config: PretrainConfigContainer) -> dict[str, Any]:
    """What decides the samples, but is not in upstream's hash of them."""
    dataset = config.data.dataset
    return {"--seq-length": dataset.sequence_length, "--split": dataset.split} if dataset else {}


def _other_samples(folder: Path, config: PretrainConfigContainer) -> Iterator[str]:
    try:
        theirs = json.loads((folder / _RECORD).read_bytes())
    except (OSError, ValueError):  # Megatron's own teachers leave no such file.
        return
    require_known_version(theirs.get("version", 1), _RECORD_VERSION, folder / _RECORD)
    for flag, value in _samples(config).items():
        if theirs.get(flag, value) != value:
            yield f"the teacher in {folder} had {flag} {theirs[flag]}, not {value}."


def save_with_logits(save: Save, step: int, /, *args: Any, **options: Any) -> None:
    """In place of `save`. The outputs come first, since a restart goes on after the saved step."""
    if saver := get_logits_saver():
        saver._write_batched_tar(*saver.take_pending_data())
    dist.barrier()
    config = get_run_config()
    folder = config.offline_distillation.teacher_save.directory
    if dist.get_rank() == 0 and "://" not in folder:
        record = {"version": _RECORD_VERSION, **_samples(config)}
        write_atomically(Path(folder, _RECORD), json.dumps(record).encode())
    if not config.train.freeze_all_layers:
        save(step, *args, **options)
    elif dist.get_rank() == 0:
        write_atomically(Path(config.checkpoint.save, TRACKER), str(step).encode())


class Student(Callback):
    """Sees to it that the KL term has its logits, and is part of the loss."""

    def on_train_start(self, context: CallbackContext) -> None:
        # The cross-entropy overwrites fp32 logits, and the KL term reads them afterwards.
        if head := getattr(unwrap_model(context.model)[-1], "output_layer", None):
            head.register_forward_hook(_copied)

    def on_train_step_end(self, context: CallbackContext) -> None:
        if context.loss_dict and "logits distillation loss" not in context.loss_dict:
            with reporting_mistakes():  # Here, since a script has nothing that would.
                raise UsageError(
                    "--logits-load-dir has no effect with this loss function. Use that of "
                    "megatron.training.losses.build_loss_func."
                )


def _copied(module: torch.nn.Module, inputs: Any, result: tuple) -> tuple:
    logits, *rest = result
    return (logits.clone() if logits.dtype == torch.float32 else logits), *rest
