"""--async-save where Megatron's own cannot run: without nvidia-resiliency-ext, or on a CPU.

Megatron saves as if it were to wait. But each tensor is only copied to the host, and a thread
writes the copies. The step is published once all ranks have written theirs.
"""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.strategies import nvrx
from megatron.training.async_utils import maybe_finalize_async_save
from megatron.training.callbacks import Callback, CallbackContext

from megatron_ext.compat.on_demand import writing_through
from megatron_ext.feature import Feature, Save
from megatron_ext.launch.machine import Machine
from megatron_ext.training.run import Run

# They tune Megatron's own background writer.
_OF_UPSTREAMS_WRITER = """
    use_persistent_ckpt_worker ckpt_assume_constant_structure async_ckpt_cpu_priority
    async_ckpt_io_priority async_ckpt_use_cpu_shm
"""


class BackgroundSaving(Feature):
    name = "saving in the background"
    is_ours = False
    saves: "SavesInFlight | None" = None

    def is_on(self) -> bool:
        return True

    def fit(self, machine: Machine) -> None:
        command, args = self.command, self.args
        has_package = machine.has("nvidia_resiliency_ext") and nvrx.has_nvrx_async_support()
        # Megatron's writer is a process, which the signal to exit could end in mid-save.
        is_safe = not args.exit_signal_handler
        if machine.assumed or (has_package and args.device == "cuda" and is_safe):
            return
        idle = [dest for dest in _OF_UPSTREAMS_WRITER.split() if command.changed(dest)]
        if typed := [command.spell(dest) for dest in idle if command.given(dest)]:
            command.notices.append(
                f"{', '.join(typed)}: no effect, since this run does not save through "
                "nvidia-resiliency-ext."
            )
        for dest in idle:
            command.drop(dest)
        self.is_ours, args.async_save = args.async_save, False
        if self.is_ours and not args.use_gloo_process_groups:
            command.notices.append("--async-save needs gloo's process groups here, so saves wait.")
            self.is_ours = False
        if self.is_ours and ("://" in (args.save or "") or args.non_persistent_ckpt_type):
            command.notices.append(
                "--async-save waits for a non-persistent checkpoint, or one in an object store."
            )

    def callbacks(self, run: Run) -> dict[str, Callback]:
        if self.args.async_save:  # Megatron's own.
            run.saver.finish = functools.partial(maybe_finalize_async_save, blocking=True)
        if not (self.is_ours and run.saver.root):
            return {}
        self.saves = SavesInFlight(run)
        return {"SavesInFlight": self.saves}

    def around_save(self, save: Save) -> Save:
        return functools.partial(self.saves.start, save) if self.saves else save


class SavesInFlight(Callback):
    """There is at most one. The saver waits for it before it begins another."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.writer: Any = None
        """It is there only while the run trains. A last save has nothing to hide behind."""
        self.pending: tuple[int, Future[Any], Callable[[], None]] | None = None
        run.saver.finish = self.finish

    def on_train_start(self, context: CallbackContext) -> None:
        from megatron_ext.features.recovery.writer import BackgroundWriter

        timeout = timedelta(minutes=self.run.job.command.args.distributed_timeout_minutes)
        self.writer = self.run.stack.enter_context(BackgroundWriter(timeout))

    def start(self, save: Save, step: int, /, *args: Any, **options: Any) -> None:
        if self.writer is None or not (options.get("save") and options.get("on_saved")):
            return save(step, *args, **options)
        written: list[Future[Any]] = []

        def write(*state: Any, **how: Any) -> None:
            written.append(self.writer.submit(*state, **how))

        publish = options.pop("on_saved")
        with writing_through(write).applied():
            save(step, *args, **options)
        if written:
            self.pending = step, written[0], publish
        return None

    def on_train_step_start(self, context: CallbackContext) -> None:
        if self.pending:
            device = self.run.job.command.args.device
            busy = torch.tensor(int(not self.pending[1].done()), device=device)
            dist.all_reduce(busy)
            if not busy:
                self.finish()

    def finish(self) -> None:
        if self.pending:
            (step, written, publish), self.pending = self.pending, None
            with self.run.saver.explaining_failure(step):
                written.result()
                publish()

    def on_train_end(self, context: CallbackContext) -> None:
        self.finish()
        self.writer = None
