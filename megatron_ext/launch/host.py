"""Settings of this process that decide how fast the kernels run: threads and allocator."""

import ctypes
import os
import platform
from pathlib import Path

import torch

# The parameters of glibc's mallopt.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def share_cores(processes: int) -> int:
    """Give this process its share of the machine's cores, unless the user chose a number."""
    chosen = os.environ.get("OMP_NUM_THREADS")
    # torchrun exports 1 whenever it starts several processes, however many cores there are.
    by_torchrun = chosen == "1" and processes > 1 and "TORCHELASTIC_RUN_ID" in os.environ
    if chosen is None or by_torchrun:
        torch.set_num_threads(max(1, usable_cores() // processes))
    return torch.get_num_threads()


def usable_cores() -> int:
    """Physical cores that this process may use, within its container's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cpus = os.sched_getaffinity(0)
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(topology.format(cpu)) or cpu for cpu in cpus})
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")
    return max(1, min(cores, int(quota) // int(period))) if quota.isdecimal() else cores


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def keep_freed_memory() -> bool:
    """Make glibc reuse large blocks, as torch's allocator does on a GPU. Returns whether it did.

    By default each large tensor is mapped afresh, and the kernel zeroes every page of it.
    """
    user_tuned = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] != "glibc" or user_tuned:
        return False
    libc = ctypes.CDLL(None)
    return bool(libc.mallopt(_M_MMAP_MAX, 0) and libc.mallopt(_M_TRIM_THRESHOLD, -1))
