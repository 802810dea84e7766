"""Settings of this process that decide how fast the kernels run: threads and allocator."""

import ctypes
import os
import platform
import re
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


def processor_name() -> str:
    found = re.search(r"^model name\s*: (.+)", _read("/proc/cpuinfo"), re.MULTILINE)
    return found[1] if found else platform.machine()


def multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether the processor has instructions for products in bf16 or fp16, and torch uses them."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    # oneDNN also says yes where it emulates bf16 on plain AVX-512. Only x86 has this key.
    is_emulated = not torch.cpu.get_capabilities().get("avx512_bf16", True)
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() and not is_emulated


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
