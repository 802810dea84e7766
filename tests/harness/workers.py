"""Two ways to start a worker that has Megatron: by importing it, or by forking from who has."""

import gc
import importlib
import multiprocessing
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle

import psutil

from megatron_ext.toolkit.local_ranks import kill_ranks

_SPAWN = multiprocessing.get_context("spawn")
# A first run would import these, in every worker.
_IMPORTED_LATE = ("megatron_ext.training.run", "torch._dynamo", "megatron.core.tokenizers.text")


def _kill(processes):
    """With what they have started. Upstream's teacher leaves a manager that would wait for ever."""
    descendants = []
    for process in (each for each in processes if each.is_alive()):
        with suppress(psutil.Error):
            descendants += psutil.Process(process.pid).children(recursive=True)
    kill_ranks(processes)
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()


def _load(set_up):
    from megatron_ext.compat.imports import import_megatron

    multiprocessing.set_start_method("fork", force=True)  # For loaders, as under torchrun.
    if set_up:
        set_up()
    import_megatron()


def _load_and_serve(serve, connection, set_up):
    _load(set_up)
    gc.freeze()
    serve(connection)


class Spawner:
    """Each worker imports Megatron itself. On a GPU it must, since CUDA does not survive a fork."""

    def __init__(self, serve, set_up):
        self._serve = serve
        self._set_up = set_up
        self._processes = []

    def start(self, connection):
        """Start a worker that calls `serve(connection)`."""
        arguments = (self._serve, connection, self._set_up)
        process = _SPAWN.Process(target=_load_and_serve, args=arguments)
        process.start()
        self._processes.append(process)

    def stop(self):
        _kill(self._processes)
        self._processes = []

    close = stop


class Forker:
    """One process imports Megatron, and workers are forked from it in a fraction of a second."""

    def __init__(self, serve, set_up):
        self._serve = serve
        self._set_up = set_up
        self._parent = None

    def start(self, connection):
        """Start a worker that calls `serve(connection)`."""
        if self._parent is None:
            self._orders, theirs = _SPAWN.Pipe()
            arguments = (self._serve, theirs, self._set_up)
            self._parent = _SPAWN.Process(target=_fork_on_order, args=arguments)
            self._parent.start()
            theirs.close()
        self._orders.send("start")
        send_handle(self._orders, connection.fileno(), self._parent.pid)

    def stop(self):
        """Kill the workers, and keep their parent."""
        if self._parent is None:
            return
        try:
            self._orders.send("stop")
            self._orders.recv()
        except (OSError, EOFError):  # It has failed to load.
            self._parent.join()
            self._parent = None

    def close(self):
        self.stop()
        if self._parent is not None:
            _kill([self._parent])
            self._parent = None


def _fork_on_order(serve, orders, set_up):
    _load(set_up)
    for name in _IMPORTED_LATE:
        importlib.import_module(name)
    gc.freeze()
    workers = []
    try:
        while True:
            if orders.recv() == "start":
                with Connection(recv_handle(orders)) as connection:
                    worker = multiprocessing.Process(target=serve, args=(connection,))
                    worker.start()
                workers.append(worker)
            else:
                _kill(workers)
                workers = []
                orders.send("stopped")
    finally:
        _kill(workers)  # The tests' own process has died.
