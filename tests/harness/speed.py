"""What makes hundreds of tiny distributed runs cheap. Neither changes what a run computes."""

import functools
import os
import socket
from contextlib import suppress

from torch.distributed import Backend, ProcessGroupGloo, distributed_c10d

from tests import te_on_cpu


def never_preempt():
    """For this process and all that it starts.

    Gloo's network thread spins while another thread holds a connection's lock. If it has pushed
    that thread off its core, it does so for a whole time slice, in nearly every collective.
    """
    with suppress(AttributeError, OSError):  # Only Linux has it, and a container may forbid it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def share_one_gloo_device():
    """A run makes some twenty groups, each with a network thread that wakes every 10 ms.

    Here they share one. Tests that start fresh processes keep torch's default.
    """
    if not hasattr(distributed_c10d, "_create_gloo_process_group"):
        return  # Older versions of torch have no such place.
    Backend._ensure_backend_registered("gloo")
    Backend._plugins["GLOO"] = Backend._plugins["GLOO"]._replace(creator_fn=_create_group)


def become_a_te_node():
    share_one_gloo_device()
    te_on_cpu.install()


def _create_group(group, backend_options):
    if os.getenv("TORCH_GLOO_LAZY_INIT") == "1":  # Lazy groups that share a device hang.
        return distributed_c10d._create_gloo_process_group(group, backend_options)
    options = ProcessGroupGloo._Options()
    options._devices = [_device(os.getpid())]
    options._timeout = group.timeout
    options.global_ranks_in_group = group.global_ranks_in_group
    options.group_name = group.group_id
    return ProcessGroupGloo(group.store, group.group_rank, group.group_size, options)


@functools.cache
def _device(_pid):
    """One for each process, since its thread does not survive a fork."""
    return ProcessGroupGloo.create_device(interface=socket.if_indextoname(1))
