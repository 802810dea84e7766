"""Other kernels for torch's matrix products on a CPU, while a job runs.

They are registered with torch's dispatcher, below autograd. So they serve Megatron's layers, ours,
compiled graphs and every backward pass alike.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_ext.launch import host

aten = torch.ops.aten

# Each with the operator that computes it in fp32.
_PRODUCTS = {
    aten.mm.default: aten.mm.default,
    aten.mm.out: aten.mm.default,
    aten.bmm.default: aten.bmm.default,
    aten.bmm.out: aten.bmm.default,
    aten.addmm.default: aten.addmm.default,
    aten.addmm.out: aten.addmm.default,
    aten.addmm_.default: aten.addmm.default,
    aten.baddbmm.default: aten.baddbmm.default,
    aten.baddbmm.out: aten.baddbmm.default,
}
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
_ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default

# Up to here, torch's dot products read a half-precision weight sooner than it can be converted.
_FEW_ROWS = 4
# oneDNN builds a kernel for each new shape. Below these, that can cost more than it gains.
_ONEDNN_ROWS = 256
_ONEDNN_MULTIPLICATIONS = 2**27
# Rows that are no multiple of this, as an expert's, rarely recur. One use must repay the kernel.
_USUAL_ROWS = 32
_ONEDNN_MULTIPLICATIONS_ONCE = 2**30


@contextmanager
def _replacing(kernels: dict[Any, Callable[..., Any]]) -> Iterator[None]:
    """Each kernel is called with the one that it replaces, and then the operator's arguments."""

    def call(kernel: Any, replaced: Any, keys: Any, *args: Any, **options: Any) -> Any:
        return kernel(partial(replaced.call_boxed, keys), *args, **options)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for operator, kernel in kernels.items():
            replaced = torch.library.get_kernel(operator, "CPU")
            with warnings.catch_warnings(action="ignore"):  # That a kernel is being replaced.
                library.impl(
                    operator,
                    partial(call, kernel, replaced),
                    "CPU",
                    with_keyset=True,
                    allow_override=True,
                )
        yield


def in_fp32(dtype: torch.dtype) -> AbstractContextManager[None]:
    """The results are rounded once, as those of a processor that has the instructions are."""
    kernels = {operator: partial(_product, dtype, operator) for operator in _PRODUCTS}
    kernels[_ATTENTION] = partial(_attention, dtype)
    kernels[_ATTENTION_BACKWARD] = partial(_attention_backward, dtype)
    return _replacing(dict(kernels))


def _product(dtype: torch.dtype, operator: Any, plain: Any, *args: Tensor, **options: Any) -> Any:
    left, right = args[-2:]
    is_thin = left.ndim == 2 and len(left) <= _FEW_ROWS and right.stride(0) == 1
    if is_thin or any(each.dtype != dtype for each in args):
        return plain(*args, **options)
    out = args[0] if operator is aten.addmm_.default else options.pop("out", None)
    result = _PRODUCTS[operator](*(each.float() for each in args), **options)
    if out is None:
        return result.to(dtype)
    if out.shape != result.shape:
        out.resize_(result.shape)
    return out.copy_(result)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) else value


def _attention(dtype: torch.dtype, plain: Any, *args: Any, **options: Any) -> Any:
    if args[0].dtype != dtype:
        return plain(*args, **options)
    options = {name: _widened(value) for name, value in options.items()}
    output, log_sum = plain(*map(_widened, args), **options)
    return output.to(dtype), log_sum


def _attention_backward(dtype: torch.dtype, plain: Any, *args: Any, **options: Any) -> Any:
    if args[0].dtype != dtype:
        return plain(*args, **options)
    options = {name: _widened(value) for name, value in options.items()}
    return tuple(each.to(dtype) for each in plain(*map(_widened, args), **options))


def onednn_beats_blas() -> bool:
    """MKL is not tuned for AMD's processors, and leaves their AVX-512 unused."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and bool(torch.backends.mkldnn.enabled) and "AMD" in host.processor_name()


def on_onednn() -> AbstractContextManager[None]:
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return _replacing({aten.mm.default: partial(_mm_on_onednn, has_avx512)})


def _mm_on_onednn(has_avx512: bool, plain: Any, left: Tensor, right: Tensor) -> Tensor:
    if not (left.ndim == right.ndim == 2 and left.dtype == right.dtype == torch.float32):
        return plain(left, right)
    least = _ONEDNN_MULTIPLICATIONS_ONCE if len(left) % _USUAL_ROWS else _ONEDNN_MULTIPLICATIONS
    is_large = len(left) >= _ONEDNN_ROWS and len(left) * right.numel() >= least
    # With AVX2 it wins only a forward pass's product. It would have to copy any third layout.
    is_forward = right.mT.is_contiguous()
    gains = is_forward or (has_avx512 and right.is_contiguous())
    if is_large and gains and left.is_contiguous():
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return plain(left, right)
