"""torch's fused attention, kept away from the kernels that would be slow or wrong."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron_ext.compat import devices

_WIDEST_FLASH_HEAD = 256


def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    dropout: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """Takes `[batch, heads, sequence, channels]`. Keys and values may have fewer heads."""
    sharing = query.shape[1] // key.shape[1]
    # On CUDA, only flash attention is sure to take shared heads. The fallback holds the matrix.
    if sharing > 1 and devices.is_cuda(query.device) and not _suits_flash(query, mask):
        key = key.repeat_interleave(sharing, dim=1)
        value = value.repeat_interleave(sharing, dim=1)
    return F.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )


def _suits_flash(query: Tensor, mask: Tensor | None) -> bool:
    return (
        mask is None
        and query.dtype != torch.float32
        and query.shape[3] <= _WIDEST_FLASH_HEAD
        and devices.generation() >= devices.AMPERE
    )


def without_cudnn(device: torch.device) -> AbstractContextManager[object]:
    """cuDNN builds a plan for each new length, and decodes wrongly on a B200."""
    if not devices.is_cuda(device):
        return nullcontext()
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(others)
