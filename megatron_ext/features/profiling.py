"""The profilers that upstream lacks: Chrome traces in a folder of one's choice, and roctracer."""

import ctypes
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core.utils import configure_nvtx_profiling
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.config import ProfilingConfig

from megatron_ext.arguments.options import ProfilerOptions
from megatron_ext.launch.machine import find_roctracer


class _Window(Callback):
    """Covers the steps after `profile_step_start`, up to and including `profile_step_end`."""

    def __init__(self, config: ProfilingConfig) -> None:
        self.config = config
        self.running = self.has_run = False

    def on_train_step_start(self, context: CallbackContext) -> None:
        config, done = self.config, context.train_state.iteration
        chosen = not config.profile_ranks or dist.get_rank() in config.profile_ranks
        if (
            chosen
            and not self.running
            and config.profile_step_start <= done < config.profile_step_end
        ):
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
        print(f"wrote {path}", flush=True)


class Roctracer(_Window):
    """Opens and closes the window of an outer `hipprof --trace-off`, which writes the trace."""

    def start(self) -> None:
        self.library = ctypes.CDLL(find_roctracer())
        self.library.roctracer_start()

    def stop(self, step: int) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.library.roctracer_stop()


def take_over_profiling(config: ProfilingConfig, options: ProfilerOptions) -> list[Callback]:
    """Our profiler for this run, if it needs one. Upstream's is then switched off."""
    wanted = config.use_nsys_profiler or config.use_pytorch_profiler
    if not wanted or not (options.use_hip_profiler or options.profile_dir):
        return []
    config.use_nsys_profiler = config.use_pytorch_profiler = False
    if options.profile_dir:
        return [ChromeTrace(config, Path(options.profile_dir))]
    return [Roctracer(config)]
