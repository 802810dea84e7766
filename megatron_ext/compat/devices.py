"""The two questions about GPUs that the rest of the package asks.

Call them through the module, as `devices.is_cuda(...)`. A test can then answer for a GPU, and so
run its branches on a CPU or on meta tensors.
"""

import torch


def is_cuda(device: torch.device | str) -> bool:
    return str(device).startswith("cuda")


def gpu_count() -> int:
    """The GPUs that the driver lists. Asking does not start CUDA, so its variables can be set."""
    return torch.cuda.device_count()
