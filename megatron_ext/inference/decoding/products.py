"""Products of a few rows with a large weight, which are most of a decoding step."""

from collections import Counter
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.compat import devices

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Computes what `F.linear` does."""

_FEW_ROWS = 32
_SMALLEST_FOR_ONEDNN = 2**16  # Below this many weights, the call costs more than it saves.
_USES_BEFORE_PACKING = 8  # A short answer would not repay the copy.
_MOST_PACKED_BYTES = 4 * 2**30


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = inputs.numel() // inputs.shape[-1]
    if devices.is_cuda(inputs.device) or inputs.dtype != torch.float32 or not 1 < rows <= _FEW_ROWS:
        return F.linear(inputs, weight, bias)
    # For a few rows, a CPU's BLAS is faster with the large matrix on the left.
    output = (weight @ inputs.reshape(rows, -1).T).T.contiguous().view(*inputs.shape[:-1], -1)
    return output if bias is None else output.add_(bias)


class PackedLinear:
    """A `Linear` for weights that do not change while it lives. It records no gradients.

    A CPU's BLAS rearranges the weight in every call, which for a few rows takes longer than the
    arithmetic. This keeps a copy of each weight in the order in which oneDNN reads it.
    """

    def __init__(self, device: torch.device) -> None:
        is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        has_onednn = is_x86 and torch.backends.mkldnn.is_available()
        self.has_onednn = has_onednn and not devices.is_cuda(device)
        self.uses: Counter[Tensor] = Counter()
        self.packed: dict[Tensor, Tensor] = {}
        self.spare_bytes = _MOST_PACKED_BYTES

    def __call__(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        packed = self.packed.get(weight)
        if packed is not None:
            return _onednn_linear(inputs, packed, bias)
        is_one_row = inputs.numel() == inputs.shape[-1]  # BLAS then reads the weight as it lies.
        if is_one_row or not self._suits_onednn(weight):
            return linear(inputs, weight, bias)
        self.uses[weight] += 1
        if self.uses[weight] >= _USES_BEFORE_PACKING and weight.nbytes <= self.spare_bytes:
            self.spare_bytes -= weight.nbytes
            self.packed[weight] = torch.ops.mkldnn._reorder_linear_weight(weight, _FEW_ROWS)
        return _onednn_linear(inputs, weight, bias)

    def _suits_onednn(self, weight: Tensor) -> bool:
        is_large = weight.numel() >= _SMALLEST_FOR_ONEDNN
        return self.has_onednn and is_large and weight.dtype == torch.float32


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
