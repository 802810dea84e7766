"""Worker processes that outlive a scenario, because importing Megatron costs seconds."""

import faulthandler
import gc
import os
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from pathlib import Path

from megatron_ext.toolkit.local_ranks import make_local_rank
from tests.harness.workers import Forker, Spawner

TIMEOUT_SECONDS = 300


def _serve(connection):
    stacks = os.open(f"{connection.recv()}/{os.getpid()}", os.O_WRONLY | os.O_CREAT)
    faulthandler.register(signal.SIGUSR1, stacks)  # It works even if the GIL is never released.
    while job := connection.recv():
        function, arguments, rank, size, url = job
        make_local_rank(rank, size)
        os.environ["JOB_DIST_URL"] = url
        try:
            connection.send((True, function(*arguments)))
        except BaseException:
            connection.send((False, traceback.format_exc()))
        _free_process_groups()


def _free_process_groups():
    """A run leaves some twenty, in cycles and in TE's caches, and each has a busy thread."""
    if distributed := sys.modules.get("transformer_engine.pytorch.distributed"):
        distributed.get_distributed_world_size.cache_clear()
        distributed.get_distributed_rank.cache_clear()
    if "torch.distributed.tensor" in sys.modules:  # FSDP's meshes stay in its caches.
        from torch.distributed.tensor.debug import _clear_sharding_prop_cache

        _clear_sharding_prop_cache()
    gc.collect()


def dist_url():
    """Where the ranks of the current job meet."""
    return os.environ.get("JOB_DIST_URL", "env://")


class Ranks:
    def __init__(self, set_up=None, forked=False):
        """`set_up` is called before Megatron is imported. Workers on a GPU cannot be `forked`."""
        kind = Forker if forked else Spawner
        # Two, so that neighbouring ranks hash strings differently, as they do in a real job.
        self._starters = [kind(_serve, set_up), kind(_serve, set_up)]
        self._connections = []
        self._stacks = tempfile.TemporaryDirectory()
        self._stores = tempfile.TemporaryDirectory()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def stop(self):
        """The next job gets new workers."""
        for starter in self._starters:
            starter.stop()
        self._connections = []
        for path in Path(self._stacks.name).glob("*"):
            path.unlink()

    def close(self):
        self.stop()
        for starter in self._starters:
            starter.close()
        self._stacks.cleanup()
        self._stores.cleanup()

    def run(self, size, function, *arguments, timeout=TIMEOUT_SECONDS):
        """Call a module-level function on `size` ranks, and return each one's result."""
        for rank in range(len(self._connections), size):
            ours, theirs = Pipe()
            with theirs:
                self._starters[rank % 2].start(theirs)
            ours.send(self._stacks.name)
            self._connections.append(ours)
        connections = self._connections[:size]
        # It outlives the job. A store whose folder goes while it closes waits for it to come back.
        folder = tempfile.mkdtemp(dir=self._stores.name)
        for rank, connection in enumerate(connections):
            connection.send((function, arguments, rank, size, f"file://{folder}/store"))
        try:
            return self._collect(connections, timeout)
        except BaseException:
            self.stop()  # The other ranks may be waiting for the one that failed.
            raise

    def _collect(self, connections, timeout):
        results, deadline = {}, time.monotonic() + timeout
        while pending := [each for each in connections if each not in results]:
            if not (ready := wait(pending, deadline - time.monotonic())):
                raise TimeoutError(f"{len(pending)} ranks did not finish\n{self._where()}")
            for connection in ready:
                succeeded, results[connection] = connection.recv()
                if not succeeded:
                    rank = connections.index(connection)
                    raise RuntimeError(f"rank {rank} failed:\n{results[connection]}")
        return [results[connection] for connection in connections]

    def _where(self):
        """The stacks of all workers' threads."""
        paths = sorted(Path(self._stacks.name).iterdir())
        for path in paths:
            with suppress(ProcessLookupError):
                os.kill(int(path.name), signal.SIGUSR1)
        time.sleep(1)
        return "\n".join(f"Process {path.name}:\n{path.read_text()}" for path in paths)
