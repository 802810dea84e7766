"""Worker processes that outlive a scenario, because importing Megatron costs seconds."""

import gc
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

from megatron_ext.toolkit.local_ranks import kill_ranks, make_local_rank

TIMEOUT_SECONDS = 150


def _serve(connection, set_up):
    from megatron_ext.compat.imports import import_megatron

    multiprocessing.set_start_method("fork", force=True)  # For loaders, as under torchrun.
    if set_up:
        set_up()
    import_megatron()
    gc.freeze()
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
    def __init__(self, set_up=None):
        """Each worker calls `set_up` once, before it imports Megatron."""
        self._workers, self._set_up = [], set_up

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        kill_ranks(process for process, _ in self._workers)
        self._workers = []

    def run(self, size, function, *arguments, timeout=TIMEOUT_SECONDS):
        """Call a module-level function on `size` ranks, and return each one's result."""
        context = multiprocessing.get_context("spawn")
        while len(self._workers) < size:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self._set_up))
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        connections = [connection for _, connection in self._workers[:size]]
        with tempfile.TemporaryDirectory() as folder:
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
                raise TimeoutError(f"{len(pending)} ranks did not finish")
            for connection in ready:
                succeeded, results[connection] = connection.recv()
                if not succeeded:
                    rank = connections.index(connection)
                    raise RuntimeError(f"rank {rank} failed:\n{results[connection]}")
        return [results[connection] for connection in connections]
