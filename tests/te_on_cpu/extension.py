"""`transformer_engine_torch`, TE's C++ extension, in plain torch.

It has the kernels that the tests reach: products, norms, activations, RoPE and the optimizers.
Attention is TE's own unfused backend. Any other kernel can be imported, and raises when called.
"""

import enum
import functools
import re

import torch
import torch.nn.functional as F

from tests.te_on_cpu import SITE

_PYTHON = SITE / "transformer_engine/pytorch"


class _Absent(type):
    """Stands for a kernel, a class or an enumeration."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return cls.members.setdefault(name, len(cls.members))

    def __call__(cls, *_, **__):
        raise NotImplementedError(f"{cls.__name__} has no stand-in in {__file__}")


@functools.cache
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Absent(name, (), {"members": {}})


def _names_in(pattern, *paths):
    found = (name for path in paths for name in re.findall(pattern, path.read_text()))
    return list(dict.fromkeys(found))


# TE takes these through `import *`, and checks both enumerations against its own.
__all__ = _names_in(r"\b(?:tex|ext)\.([A-Za-z]\w*)", *_PYTHON.rglob("*.py"))
DType = enum.IntEnum("DType", _names_in(r"tex\.DType\.(k\w+)\)", _PYTHON / "constants.py"), start=0)
NVTE_Fused_Attn_Backend = enum.IntEnum(
    "NVTE_Fused_Attn_Backend",
    _names_in(r"Attn_Backend\.(NVTE_\w+)", _PYTHON / "cpp_extensions/fused_attn.py"),
)
_DTYPES = {
    DType.kFloat32: torch.float32,
    DType.kFloat16: torch.float16,
    DType.kBFloat16: torch.bfloat16,
}


def get_cublasLt_version():
    return 130000


def get_cudnn_version():
    return 91900


def get_num_cublas_streams():
    return 1


def get_fused_attn_backend(*_, **__):
    return NVTE_Fused_Attn_Backend.NVTE_No_Backend, "there is no cuDNN on a CPU"


def _gradients(function, grad, *inputs):
    """Backward kernels come from autograd, so that only the forward formulas are ours."""
    with torch.enable_grad():
        leaves = [tensor.detach().float().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        found = torch.autograd.grad(output, leaves, grad.float().reshape(output.shape))
    return [each.to(tensor.dtype) for each, tensor in zip(found, inputs, strict=True)]


# Products. cuBLAS counts in columns, so in torch's terms they are b @ a.


def _multiply(a, transpose_a, b, transpose_b, bias, is_backward):
    """The product, and in the backward pass the bias's gradient."""
    assert a.dtype == b.dtype
    left, right = b.flatten(end_dim=-2).float(), a.flatten(end_dim=-2).float()
    product = (left.T if transpose_b else left) @ (right.T if transpose_a else right)
    if not transpose_b:
        product = product.view(*b.shape[:-1], product.shape[-1])
    if bias is None or not bias.numel():
        return product, None
    if is_backward:
        return product, left.sum(dim=0).to(bias.dtype)
    return product + bias, None


def _store(product, out, accumulate):
    return out.add_(product.view_as(out)) if accumulate else out.copy_(product.view_as(out))


def generic_gemm(
    a, transpose_a, b, transpose_b, out, quantizer, out_dtype, bias, bias_dtype, gelu, gelu_input,
    is_backward, workspace, workspace_size, accumulate, split_accumulator, *, comm_overlap, alpha,
    **_,
):  # fmt: skip
    assert quantizer is None and comm_overlap is None and not gelu and alpha == 1
    product, bias_gradient = _multiply(a, transpose_a, b, transpose_b, bias, is_backward)
    if out is None:
        out = product.to(b.dtype if out_dtype is None else _DTYPES[DType(int(out_dtype))])
    else:
        _store(product, out, accumulate)
    return out, bias_gradient, None, None


def te_general_grouped_gemm(
    a_list, transpose_a, b_list, transpose_b, outs, out_dtype, splits, biases, bias_dtype,
    is_one_output, gelu_inputs, is_backward, workspaces, workspace_size, accumulate, *_,
):  # fmt: skip
    if is_one_output:
        outs = outs[0].flatten(end_dim=-2).split([int(rows) for rows in splits])
    for a, b, out, bias in zip(a_list, b_list, outs, biases, strict=True):
        product, bias_gradient = _multiply(a, transpose_a, b, transpose_b, bias, is_backward)
        _store(product, out, accumulate)
        if bias_gradient is not None:
            bias.copy_(bias_gradient)
    return biases


# Norms. The backward kernels get the statistics, but not epsilon, so they are written out.


def _normalize(rows, weight, eps, zero_centered, mean):
    centered = rows.float() - mean[..., None]
    inverse_deviation = (centered.square().mean(dim=-1) + eps).rsqrt()
    gain = weight.float() + zero_centered
    return centered * inverse_deviation[..., None] * gain, inverse_deviation


def rmsnorm_fwd(rows, weight, eps, out, quantizer, dtype, margin, zero_centered):
    assert out is None and quantizer is None
    normalized, inverse_deviation = _normalize(rows, weight, eps, zero_centered, torch.zeros(()))
    return normalized.to(_DTYPES[DType(int(dtype))]), None, inverse_deviation


def layernorm_fwd(rows, weight, bias, eps, out, quantizer, dtype, margin, zero_centered):
    assert out is None and quantizer is None
    mean = rows.float().mean(dim=-1)
    normalized, inverse_deviation = _normalize(rows, weight, eps, zero_centered, mean)
    return (normalized + bias).to(_DTYPES[DType(int(dtype))]), mean, inverse_deviation


def layernorm_bwd(grad, rows, mean, inverse_deviation, weight, margin, zero_centered):
    """Without a `mean`, this is RMSNorm's."""
    grad, scale = grad.float().reshape(-1, len(weight)), inverse_deviation.reshape(-1, 1)
    centered = rows.float().reshape(grad.shape) - (0 if mean is None else mean.reshape(-1, 1))
    unit, scaled = centered * scale, grad * (weight.float() + zero_centered)
    grad_rows = scaled - unit * (scaled * unit).mean(dim=1, keepdim=True)
    if mean is not None:
        grad_rows -= scaled.mean(dim=1, keepdim=True)
    grad_rows = (grad_rows * scale).to(rows.dtype).view(rows.shape)
    return grad_rows, (grad * unit).sum(dim=0).to(weight.dtype), grad.sum(dim=0).to(weight.dtype)


def rmsnorm_bwd(grad, rows, inverse_deviation, weight, margin, zero_centered):
    return layernorm_bwd(grad, rows, None, inverse_deviation, weight, margin, zero_centered)[:2]


# Activations


def _activation(function):
    def forward(hidden, quantizer):
        assert quantizer is None
        return function(hidden.float()).to(hidden.dtype)

    def backward(grad, hidden, quantizer):
        assert quantizer is None
        return _gradients(function, grad, hidden)[0]

    return forward, backward


def _swiglu(hidden):
    gate, up = hidden.chunk(2, dim=-1)
    return F.silu(gate) * up


swiglu, dswiglu = _activation(_swiglu)
gelu, dgelu = _activation(functools.partial(F.gelu, approximate="tanh"))


# RoPE and packed sequences


def _places(starts, tokens):
    """Each packed token's sequence, and its position in that."""
    index = torch.arange(tokens)
    sequence = torch.bucketize(index, starts[1:-1].long(), right=True)
    return sequence, index - starts[sequence]


def _rotate(heads, angles, interleaved, starts):
    if starts is None:
        angles = angles[: len(heads)]
    else:
        angles = angles[_places(starts, len(heads))[1].clamp(max=len(angles) - 1), 0]
    turned, kept = heads.tensor_split([angles.shape[-1]], dim=-1)
    if interleaved:
        partners = torch.stack([-turned[..., 1::2], turned[..., ::2]], dim=-1).flatten(-2)
    else:
        first, second = turned.chunk(2, dim=-1)
        partners = torch.cat([-second, first], dim=-1)
    return torch.cat([turned * angles.cos() + partners * angles.sin(), kept], dim=-1)


def fused_rope_forward(heads, angles, offsets, layout, interleaved, starts, cp_size, cp_rank):
    assert offsets is None and cp_size == 1 and angles.dtype == torch.float32
    return _rotate(heads.float(), angles, interleaved, starts).to(heads.dtype)


def fused_rope_backward(grad, angles, offsets, layout, interleaved, starts, cp_size, cp_rank):
    return fused_rope_forward(grad, -angles, offsets, layout, interleaved, starts, cp_size, cp_rank)


def convert_thd_to_bshd(packed, starts, batch, length):
    padded, tokens = packed.new_zeros(batch, length, *packed.shape[1:]), int(starts[-1])
    padded[_places(starts, tokens)] = packed[:tokens]
    return padded


def convert_bshd_to_thd(padded, starts, length):
    packed, tokens = padded.new_zeros(length, *padded.shape[2:]), int(starts[-1])
    packed[:tokens] = padded[_places(starts, tokens)]
    return packed


# Optimizers


@torch.no_grad()
def multi_tensor_adam(
    chunk, overflow, lists, rate, beta1, beta2, eps, step, is_decoupled, corrects_bias, decay
):
    if not isinstance(step, int):  # As pybind11 answers for `const int step`.
        raise TypeError(f"multi_tensor_adam(): incompatible function arguments: step is {step!r}")
    assert corrects_bias
    for grad, parameter, mean, square in zip(*lists, strict=True):
        if not is_decoupled:
            grad = grad + decay * parameter
        mean.lerp_(grad, 1 - beta1)
        square.lerp_(grad.square(), 1 - beta2)
        update = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
        parameter.sub_(rate * (update + is_decoupled * decay * parameter))


@torch.no_grad()
def multi_tensor_sgd(
    chunk, overflow, lists, decay, momentum, dampening, rate, nesterov, is_first, decays_last, scale
):
    assert not (dampening or nesterov or decays_last) and scale == 1
    for grad, parameter, velocity in zip(*lists, strict=True):
        velocity.mul_(0 if is_first else momentum).add_(grad + decay * parameter)
        parameter.sub_(rate * velocity)


def multi_tensor_l2norm(chunk, overflow, lists, per_tensor=False):
    norms = torch.stack([tensor.float().norm() for tensor in lists[0]])
    return norms.norm().reshape(1), norms if per_tensor else None


@torch.no_grad()
def multi_tensor_scale(chunk, overflow, lists, factor):
    for source, destination in zip(*lists, strict=True):
        destination.copy_(source * factor)


multi_tensor_scale_tensor = multi_tensor_scale
