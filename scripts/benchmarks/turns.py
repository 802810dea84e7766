"""Sides take turns step by step, since a shared processor's speed changes from minute to minute.

A side stops its own process after each step, and the driver lets the next side go on.
"""

import os
import signal
import subprocess
import time
from collections.abc import Generator, Iterable
from typing import IO

import torch


def now() -> float:
    if torch.cuda.device_count():
        torch.cuda.synchronize()
    return time.perf_counter()


class Stopwatch:
    def __init__(self, takes_turns: bool) -> None:
        self.takes_turns = takes_turns
        self.seconds: list[float] = []
        self._start: float | None = None

    def lap(self) -> None:
        """Call it before each step, and after the last."""
        if self._start is not None:
            self.seconds.append(now() - self._start)
        if self.takes_turns:
            os.kill(os.getpid(), signal.SIGSTOP)
        self._start = now()


def turns_of(command: list[str], log: IO[str]) -> Generator[None]:
    """Runs the command, and yields whenever it has stopped itself."""
    with subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1]):
                yield
                process.send_signal(signal.SIGCONT)
        finally:
            process.kill()


def take_turns(sides: Iterable[Generator[None]]) -> None:
    """One that never stops runs to its end before the next one starts."""
    running = list(sides)
    while running:
        running = [side for side in running if next(side, "ended") is None]
