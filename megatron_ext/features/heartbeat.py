"""Ends a job that has stopped making steps, and shows where each rank stands."""

import faulthandler
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from megatron.training.callbacks import Callback, CallbackContext

from megatron_ext.arguments.options import InToy, Options, option
from megatron_ext.errors import RunFailure
from megatron_ext.feature import Feature
from megatron_ext.training.run import Run

_STANDARD_ERROR = 2
FIRST_STEP_SECONDS = 600
"""The least that the first step is given, since it compiles."""
_SECONDS_FOR_OTHERS = 2.0
_SECONDS_FOR_THE_LOCK = 10


@dataclass
class HeartbeatOptions(Options):
    """The end of a job that hangs."""

    heartbeat_timeout: float | None = option(None, above=0, at_most=4 * 10**9, toy=InToy.DROPPED)
    """Print every rank's stack and exit once no step has completed for this many seconds."""


class Heartbeat(Feature):
    name = "heartbeat"
    options = HeartbeatOptions
    switch = "heartbeat_timeout"

    def callbacks(self, run: Run) -> dict[str, Callback]:
        watchdog = Watchdog(self.args.heartbeat_timeout, self.args.rank, run.saver.resume_hint)
        return {"Heartbeat": run.stack.enter_context(watchdog)}


class Watchdog(Callback):
    def __init__(self, seconds: float, rank: int, resume_hint: Callable[[], str]) -> None:
        self.seconds = seconds
        self.rank = rank
        self.resume_hint = resume_hint
        self.deadline: float | None = None
        self.step = 0
        self.is_over = threading.Event()
        self.allowed = seconds
        self.state: Any = None
        self.lock = threading.RLock()

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, name="heartbeat", daemon=True).start()
        return self

    def __exit__(self, *_: Any) -> None:
        with self.lock:
            self.is_over.set()
            faulthandler.cancel_dump_traceback_later()

    def _beat(self, state: Any, seconds: float) -> None:
        with self.lock:
            if self.is_over.is_set():
                return
            self.allowed = seconds
            self.deadline = time.monotonic() + seconds
            self.step = state.iteration
            self.state = state
            # This one also fires while a call that is stuck holds the interpreter's lock.
            late = seconds + _SECONDS_FOR_THE_LOCK
            faulthandler.dump_traceback_later(late, exit=True, file=_STANDARD_ERROR)

    def on_train_start(self, context: CallbackContext) -> None:
        self._beat(context.train_state, max(self.seconds, FIRST_STEP_SECONDS))

    def on_train_step_end(self, context: CallbackContext) -> None:
        self._beat(context.train_state, self.seconds)

    on_eval_step_end = on_test_step_end = on_eval_end = on_checkpoint_saved = on_train_step_end

    def _watch(self) -> None:
        while not self.is_over.wait(min(1.0, self.seconds / 4)):
            with self.lock:
                if self.state and self.state.iteration != self.step:  # A skipped step has no event.
                    self._beat(self.state, self.allowed)
            if self.deadline and time.monotonic() > self.deadline:
                message = (
                    f"rank {self.rank}: error: no step has completed for {self.allowed:g} s "
                    f"(--heartbeat-timeout), near step {self.step + 1}. A rank that shows no stack "
                    f"is stopped or gone. {self.resume_hint()}\n"
                )
                os.write(_STANDARD_ERROR, message.encode())
                faulthandler.dump_traceback(_STANDARD_ERROR)
                time.sleep(_SECONDS_FOR_OTHERS)  # The first exit makes the launcher end the rest.
                os._exit(RunFailure.exit_code)
