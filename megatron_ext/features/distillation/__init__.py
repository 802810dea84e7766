"""Upstream's offline distillation, in any precision, and only ever on the teacher's own samples."""

from __future__ import annotations

import functools
import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from megatron.training.callbacks import Callback

from megatron_ext.checkpoints.folders import step_of, steps_in
from megatron_ext.errors import require
from megatron_ext.feature import Feature, Save
from megatron_ext.features.distillation import record
from megatron_ext.features.distillation.shards import Shards
from megatron_ext.features.distillation.student import Student
from megatron_ext.features.distillation.teacher import Teacher
from megatron_ext.job.inputs import Inputs
from megatron_ext.job.outputs import unwritable_folders
from megatron_ext.training.run import Run

if TYPE_CHECKING:
    from megatron_ext.preflight.toy import Toy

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
            self._settle_noise()

    def _settle_noise(self) -> None:
        command = self.command
        args = self.args
        if not args.freeze_all_layers:
            if args.hidden_dropout or args.attention_dropout:
                command.notices.append(
                    "this teacher trains, so its outputs have dropout's noise. With "
                    "--freeze-all-layers they have none."
                )
            return
        dests = ("hidden_dropout", "attention_dropout", "moe_input_jitter_eps")
        noisy = [dest for dest in dests if command.given(dest) and getattr(args, dest)]
        if noisy:
            flags = ", ".join(map(command.spell, noisy))
            command.notices.append(f"{flags}: no effect, since a frozen teacher has no noise.")
        args.moe_input_jitter_eps = None  # Unlike dropout, it stays on in evaluation mode.

    def problems(self) -> Iterator[str]:
        command = self.command
        args = self.args
        if command.task.packs_documents and args.context_parallel_size > 1:
            flag = command.flag(command.task.switch)
            yield f"distillation on {flag} data does not support --context-parallel-size."
        skips = args.iterations_to_skip or args.result_rejected_tracker_filename
        if args.logits_save_directory and skips:
            yield (
                "a teacher cannot skip steps, since no student can read past the gap. Skip them "
                "in the student alone."
            )

    def open_files(self, inputs: Inputs) -> Iterator[str]:
        args = self.args
        require("zstandard", "distillation", "formats")
        is_teacher = args.logits_save_directory and args.freeze_all_layers
        if is_teacher and args.save and _holds_a_model(Path(args.save)):
            yield (
                f"{self.command.spell('save')} holds a model, whose latest step the teacher's "
                "progress would overwrite. Leave --save out."
            )
        yield from self._unfit_packing(inputs)
        if args.rank > 0:  # These files are shared, and there can be many thousands.
            return
        if _is_local(args.logits_save_directory):
            yield from self._unfit_for_teacher(inputs)
        if _is_local(args.logits_load_directory):
            yield from self._unfit_for_student(inputs)

    def _unfit_packing(self, inputs: Inputs) -> Iterator[str]:
        """Other kernels pack a micro-batch into one row. Upstream takes each row for a sample."""
        args = self.args
        train = inputs.configs.final.train
        is_packed = inputs.configs.final.data.has_cu_seqlens() and args.transformer_impl != "torch"
        accumulates = train.global_batch_size > train.micro_batch_size * args.data_parallel_size
        if is_packed and accumulates and train.micro_batch_size > 1:
            yield (
                f"distillation on packed documents with {args.transformer_impl} kernels needs "
                "--micro-batch-size 1, or else --transformer-impl torch."
            )

    def _unfit_for_teacher(self, inputs: Inputs) -> Iterator[str]:
        command = self.command
        args = self.args
        yield from unwritable_folders(command, "logits_save_directory")
        shards = Shards(Path(args.logits_save_directory))
        if shards.paths and (changes := record.changes(shards, args, inputs.configs.config)):
            yield (
                f"{command.spell('logits_save_directory')} holds outputs for other samples: "
                f"{'; '.join(changes)}. Choose a new folder."
            )

    def _unfit_for_student(self, inputs: Inputs) -> Iterator[str]:
        """Upstream finds these only in mid-step, or never."""
        args = self.args
        config = inputs.configs.config
        shards = Shards(Path(args.logits_load_directory))
        if not shards.paths:
            yield f"--logits-load-dir {shards.folder} holds no outputs of a teacher."
            return
        if not args.logits_load_ignore_hash and (changes := record.changes(shards, args, config)):
            yield (
                f"the teacher in {shards.folder} saw other samples: {'; '.join(changes)}. Give the "
                "student the teacher's data, or run a teacher on the student's."
            )
        resumed = inputs.checkpoint and inputs.checkpoint.resumed_step
        steps_done = (resumed and step_of(resumed)) or 0
        train = inputs.configs.final.train
        size = train.global_batch_size
        yield from shards.unfit_batches(train.micro_batch_size, size)
        end = train.train_iters * size
        if args.logits_load_ignore_errors:  # The teacher may still be writing.
            end = min(end, shards.reach)
        yield from shards.unreadable(range(steps_done * size, end))

    def callbacks(self, run: Run) -> dict[str, Callback]:
        args = self.args
        callbacks: dict[str, Callback] = {}
        if args.logits_save_directory:
            self.teacher = callbacks["Teacher"] = Teacher(run)
        if folder := args.logits_load_directory:
            settings = run.config.offline_distillation.student_load
            is_checked = _is_local(folder) and not settings.ignore_hash
            callbacks["Student"] = Student(Path(folder) if is_checked else None)
            if _is_local(folder):  # Upstream's reader takes the name for a pattern.
                settings.directory = glob.escape(folder)
        return callbacks

    def around_save(self, save: Save) -> Save:
        if self.args.logits_save_directory:
            return functools.partial(self.teacher.save, save)
        return save

    def shrink(self, toy: Toy) -> None:
        toy.leave_out("logits_save_directory logits_load_directory")


def _is_local(folder: str | None) -> bool:
    return folder is not None and "://" not in folder


def _holds_a_model(folder: Path) -> bool:
    return bool(steps_in(folder)) or (folder / "release").exists()
