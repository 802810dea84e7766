"""The server's helper processes. Unlike runs, they end when it does, however it is ended."""

import multiprocessing
import os
import signal
import threading

# Not forked: the server has threads, and may have started CUDA.
CONTEXT = multiprocessing.get_context("spawn")


def end_with_the_server() -> None:
    """For a helper to call first. Whatever it starts is in its process group, and ends too."""
    os.setsid()
    threading.Thread(target=_outwait_the_server, daemon=True).start()


def _outwait_the_server() -> None:
    server = multiprocessing.parent_process()
    assert server is not None
    server.join()  # It waits on a pipe, which closes even after a SIGKILL.
    os.killpg(0, signal.SIGKILL)


def end_all() -> None:
    """At a normal exit, Python would wait for them instead."""
    for helper in multiprocessing.active_children():
        helper.kill()
