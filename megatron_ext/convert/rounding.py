"""Tuned weights in a coarser type, without the loss of what was learnt.

A weight that began in bf16 has mostly moved by less than half a step of bf16. Rounded to the
nearest value, it would go back to where it began. Rounded up or down at random, in proportion, it
keeps its change on average, and the noise cancels in a layer's sums.
"""

import zlib

import torch
from torch import Tensor

_DROPPED_BITS = 16  # bf16 is the upper half of fp32.


def narrowed(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """The same for the same `name`. Values that `dtype` can hold stay exact."""
    if (tensor.dtype, dtype) != (torch.float32, torch.bfloat16):
        return tensor.to(dtype)
    random = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
    bits = torch.empty_like(tensor, dtype=torch.int32).random_(2**_DROPPED_BITS, generator=random)
    bits += tensor.view(torch.int32)
    bits &= -(2**_DROPPED_BITS)
    return torch.where(tensor.isfinite(), bits.view(torch.float32), tensor).to(dtype)
