"""The questions about GPUs that decide which branch the rest of the package takes.

Call them through the module, as `devices.is_cuda(...)`. A test can then answer for a GPU, and so
run its branches on a CPU or on meta tensors.
"""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

AMPERE = 8
BLACKWELL = 10


def is_cuda(device: torch.device | str) -> bool:
    return str(device).startswith("cuda")


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a small tensor to `device`, without waiting for the work that is queued there."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def host_buffer_for(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)


def cudnn_attends(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether torch would give their causal attention to cuDNN."""
    cudnn = torch.nn.attention.SDPBackend.CUDNN_ATTENTION.value
    return query.is_cuda and torch._fused_sdp_choice(query, key, value, is_causal=True) == cudnn


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed torch's own generator for `device`. Afterwards it is as it was."""
    is_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if is_gpu else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


def gpu_count() -> int:
    """The GPUs that the driver lists. Asking does not start CUDA, so its variables can be set."""
    return torch.cuda.device_count()


def generation() -> int:
    """The major number of this process's GPU's compute capability."""
    return torch.cuda.get_device_capability()[0]


def generation_before_start() -> int | None:
    """The first GPU's `generation`, without starting CUDA. `None` where NVML cannot tell."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    gpu, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    failed = (
        nvml.nvmlInit_v2()
        or nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(gpu))
        or nvml.nvmlDeviceGetCudaComputeCapability(gpu, ctypes.byref(major), ctypes.byref(minor))
    )
    return None if failed else major.value


def unusable_reason() -> str | None:
    """Why this build of torch cannot run on the GPUs that the driver lists."""
    if not torch.cuda.is_available():
        return "it cannot start them, most often because the driver is older than its CUDA"
    built_for = [int(major) for major in re.findall(r"sm_(\d+)\d", str(torch.cuda.get_arch_list()))]
    if built_for and generation() < min(built_for):
        return "it has no kernels for GPUs of that age"
    return None
