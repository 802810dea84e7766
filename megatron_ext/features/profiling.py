"""The profilers that upstream lacks: Chrome traces in a folder of one's choice, and roctracer."""

from __future__ import annotations

import ctypes
import ctypes.util
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from megatron.core.utils import configure_nvtx_profiling
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.config import ProfilingConfig

from megatron_ext.arguments.options import Options, option
from megatron_ext.errors import RunFailure
from megatron_ext.feature import Feature
from megatron_ext.job.inputs import Inputs
from megatron_ext.job.outputs import unwritable_folders
from megatron_ext.launch.machine import Machine
from megatron_ext.rules.hardware import turn_off
from megatron_ext.training.run import Run

if TYPE_CHECKING:
    from megatron_ext.preflight.toy import Toy


@dataclass
class ProfilerOptions(Options):
    """More ways to use --profile."""

    profile_dir: str | None = option(None, needs="profile")
    """Write a Chrome trace for each profiled rank into this folder."""

    use_hip_profiler: bool = option(False, needs="profile")
    """Start and stop roctracer around the profiled steps, on ROCm and DTK."""


class Profiling(Feature):
    name = "profilers"
    options = ProfilerOptions
    switch = "profile"

    def is_on(self) -> bool:
        return bool(self.args.profile or self.args.use_hip_profiler or self.args.profile_dir)

    def fit(self, machine: Machine) -> None:
        if self.args.use_hip_profiler and not (machine.assumed or find_roctracer()):
            lack = "libroctracer64.so, which is not under ROCM_PATH or /opt"
            turn_off(self.command, "use_hip_profiler", lack)
        if self.args.profile:
            self._choose_profiler()

    def _choose_profiler(self) -> None:
        args = self.args
        notices = self.command.notices
        if args.use_hip_profiler and args.use_pytorch_profiler:
            notices.append("--use-pytorch-profiler wins over --use-hip-profiler.")
            args.use_hip_profiler = False
        if args.use_hip_profiler:
            if args.profile_dir:
                notices.append("--profile-dir is unused: hipprof -d chooses roctracer's folder.")
                args.profile_dir = None
            return
        # Otherwise upstream calls CUDA's profiler, or writes beside the TensorBoard folder.
        upstream_can = args.tensorboard_dir if args.use_pytorch_profiler else args.device == "cuda"
        if not upstream_can and not args.profile_dir:
            args.profile_dir = "profile"
            notices.append("--profile writes Chrome traces to ./profile. --profile-dir moves them.")

    def problems(self) -> Iterator[str]:
        command = self.command
        args = self.args
        if not args.profile:
            return
        if args.profile_step_end <= args.profile_step_start:
            yield f"{command.spell('profile_step_end')} must be after --profile-step-start."
        if args.profile_step_start >= (args.train_iters or math.inf):
            command.notices.append(f"the run ends before {command.spell('profile_step_start')}.")
        if min(args.profile_ranks, default=0) >= args.world_size:
            yield f"{command.spell('profile_ranks')} names no rank of this job."

    def open_files(self, inputs: Inputs) -> Iterator[str]:
        return unwritable_folders(self.command, "profile_dir")

    def callbacks(self, run: Run) -> dict[str, Callback]:
        """If the run needs a profiler of ours, upstream's is switched off."""
        config = run.config.profiling
        folder = self.args.profile_dir
        is_wanted = config.use_nsys_profiler or config.use_pytorch_profiler
        if not is_wanted or not (self.args.use_hip_profiler or folder):
            return {}
        config.use_nsys_profiler = config.use_pytorch_profiler = False
        return {"Profiler": ChromeTrace(config, Path(folder)) if folder else Roctracer(config)}

    def shrink(self, toy: Toy) -> None:
        if self.args.profile:
            toy.changes["profile_dir"] = str(toy.scratch / "profile")


def find_roctracer() -> str | None:
    roots = [*filter(None, [os.environ.get("ROCM_PATH")]), "/opt/dtk", "/opt/rocm"]
    folders = [Path(root, folder) for root in roots for folder in ("roctracer/lib", "lib")]
    found = (path for folder in folders for path in sorted(folder.glob("libroctracer64.so*")))
    return next(map(str, found), None) or ctypes.util.find_library("roctracer64")


class _Window(Callback):
    """Covers the steps after `profile_step_start`, up to and including `profile_step_end`."""

    def __init__(self, config: ProfilingConfig) -> None:
        self.config = config
        self.running = self.has_run = False

    def on_train_step_start(self, context: CallbackContext) -> None:
        config = self.config
        is_chosen = not config.profile_ranks or dist.get_rank() in config.profile_ranks
        is_due = (
            config.profile_step_start <= context.train_state.iteration < config.profile_step_end
        )
        if is_chosen and is_due and not self.running:
            self.running = self.has_run = True
            if config.nvtx_ranges:
                configure_nvtx_profiling(True)
            self.start()

    def on_train_step_end(self, context: CallbackContext) -> None:
        step = context.train_state.iteration + 1
        if self.running and step >= self.config.profile_step_end:
            self._close(step)

    def on_train_end(self, context: CallbackContext) -> None:
        if self.running:
            self._close(context.train_state.iteration)
        elif not self.has_run and dist.get_rank() == min(self.config.profile_ranks, default=0):
            print("note: nothing was profiled: no step of this run was in the window.", flush=True)

    def _close(self, step: int) -> None:
        self.running = False
        configure_nvtx_profiling(False)
        self.stop(step)

    def start(self) -> None:
        raise NotImplementedError

    def stop(self, step: int) -> None:
        raise NotImplementedError


class ChromeTrace(_Window):
    def __init__(self, config: ProfilingConfig, folder: Path) -> None:
        super().__init__(config)
        self.folder = folder

    def start(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.observer = None
        if self.config.pytorch_profiler_collect_chakra:
            path = self.folder / f"chakra_rank{dist.get_rank()}.json"
            self.observer = torch.profiler.ExecutionTraceObserver().register_callback(str(path))
        self.profiler = torch.profiler.profile(
            record_shapes=self.config.pytorch_profiler_collect_shapes or self.config.record_shapes,
            with_stack=self.config.pytorch_profiler_collect_callstack,
            execution_trace_observer=self.observer,
        )
        self.profiler.start()

    def stop(self, step: int) -> None:
        self.profiler.stop()
        if self.observer:
            self.observer.unregister_callback()
        path = self.folder / f"trace_rank{dist.get_rank()}_step{step}.json"
        self.profiler.export_chrome_trace(str(path))
        if not _is_whole_trace(path):  # torch's profiler only logs a write that fails.
            for remains in (path, Path(f"{path}.tmp")):
                remains.unlink(missing_ok=True)
            raise RunFailure(
                f"cannot write {path}: the disk refused it. Make room, or choose another "
                "--profile-dir."
            )
        print(f"wrote {path}", flush=True)


def _is_whole_trace(path: Path) -> bool:
    """A trace can have gigabytes, so only its end is read. Its last entry is its own name."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 8192))
        end = file.read()
    return b'"traceName"' in end and end.rstrip().endswith(b"}")


class Roctracer(_Window):
    """Opens and closes the window of an outer `hipprof --trace-off`, which writes the trace."""

    def start(self) -> None:
        self.library = ctypes.CDLL(find_roctracer())
        self.library.roctracer_start()

    def stop(self, step: int) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.library.roctracer_stop()
