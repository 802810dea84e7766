"""Symmetric quantization, with the arithmetic that the format's loaders use."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

_LARGEST_FP8 = 448.0


@dataclass(frozen=True)
class Quantizer:
    """How the weights or the inputs of linears are rounded. The fields are keys of config.json."""

    type: Literal["int", "float"]
    num_bits: int
    strategy: str
    """What has a scale of its own: each channel, group or token, or the whole tensor."""
    dynamic: bool = False
    """Whether the scales come from the values at hand, and not from the files."""
    group_size: int | None = None

    @property
    def bounds(self) -> tuple[float, float]:
        if self.type == "float":
            return -_LARGEST_FP8, _LARGEST_FP8
        half = 2 ** (self.num_bits - 1)
        return -half, half - 1

    @property
    def dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.type == "float" else torch.int8

    def ranges(self, values: Tensor) -> Tensor:
        """The largest magnitude under each scale."""
        magnitudes = values.abs()
        if self.strategy == "tensor":
            return magnitudes.amax().view(1)
        if self.strategy == "group":
            return magnitudes.unflatten(-1, (-1, self.group_size)).amax(dim=-1)
        return magnitudes.amax(dim=-1, keepdim=True)

    def scales(self, ranges: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """`dtype` is that in which they will be stored."""
        lowest, highest = self.bounds
        scales = (ranges / ((highest - lowest) / 2)).to(dtype or ranges.dtype)
        return scales.masked_fill(scales == 0, torch.finfo(scales.dtype).eps)

    def encode(self, values: Tensor, scales: Tensor) -> Tensor:
        steps = (values / self._spread(scales)).clamp_(*self.bounds)
        return (steps if self.type == "float" else steps.round_()).to(self.dtype)

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        return codes.to(scales.dtype) * self._spread(scales)

    def _spread(self, scales: Tensor) -> Tensor:
        return scales.repeat_interleave(self.group_size, dim=-1) if self.group_size else scales
