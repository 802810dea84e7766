"""Starts, awaits and stops the ranks of a job that runs on this machine alone.

A rehearsal, the web page and the tests all start their own ranks, with no torchrun. They may
themselves be running under a launcher, whose variables the new ranks must not inherit.
"""

import os
import subprocess
import time
from collections.abc import Iterable, MutableMapping, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import IO

from megatron_ext.launch.environment import GLOO_INTERFACE, keep_gloo_on_loopback
from megatron_ext.launch.ranks import LAUNCHER_VARIABLES, TORCHRUN


def make_local_rank(rank: int, world_size: int, env: MutableMapping[str, str] = os.environ) -> None:
    """Edit `env` to describe one rank of a new local job, and nothing of an enclosing job."""
    for name in (*LAUNCHER_VARIABLES, GLOO_INTERFACE):
        env.pop(name, None)
    env[TORCHRUN.rank] = env[TORCHRUN.local_rank] = str(rank)
    env[TORCHRUN.world_size] = str(world_size)
    keep_gloo_on_loopback(env)


def rank_environment(rank: int, world_size: int) -> dict[str, str]:
    """The environment for a subprocess that is one rank of a local job."""
    env = dict(os.environ, PYTHONUNBUFFERED="1")
    make_local_rank(rank, world_size, env)
    return env


def start_detached(command: Sequence[str], world_size: int, log: IO[bytes]) -> list[int]:
    """Start ranks that outlive this process and its Ctrl-C. Returns their process ids."""
    pids = []
    for rank in range(world_size):
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=rank_environment(rank, world_size),
            start_new_session=True,
        )
        pids.append(process.pid)
    return pids


def run_ranks(processes: Sequence[BaseProcess], timeout: float) -> int | None:
    """Run one process for each rank. Returns the first rank to fail, or raises `TimeoutError`."""
    deadline = time.monotonic() + timeout
    try:
        for process in processes:
            process.start()
        running = dict(enumerate(processes))
        while running:
            sentinels = [process.sentinel for process in running.values()]
            if not wait(sentinels, deadline - time.monotonic()):
                raise TimeoutError(f"{len(running)} ranks did not finish")
            for rank, process in list(running.items()):
                if process.is_alive():
                    continue
                if process.exitcode:
                    return rank
                del running[rank]
        return None
    finally:
        kill_ranks(processes)  # The others would wait for a failed rank until their own timeout.


def kill_ranks(processes: Iterable[BaseProcess]) -> None:
    for process in processes:
        if process.is_alive():
            process.kill()
            process.join()
