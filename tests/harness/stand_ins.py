"""Vendors' libraries in plain torch. They accept only the calls that the real ones accept."""

import ctypes
import subprocess
import sys
from contextlib import contextmanager
from types import ModuleType

import torch
import torch.distributed as dist


@contextmanager
def installed(name, module):
    sys.modules[name] = module
    try:
        yield module
    finally:
        del sys.modules[name]


def lightop():
    module = ModuleType("lightop")
    module.calls = 0

    def rmsnorm_forward(x, weight, out, eps, training=True):
        assert x.is_contiguous() and out.is_contiguous() and out.shape == x.shape
        assert weight.shape == x.shape[-1:] and x.dtype == weight.dtype == out.dtype
        module.calls += 1
        rsigma = (x.float().square().mean(dim=-1, keepdim=True) + eps).rsqrt()
        return out.copy_(x * rsigma * weight), rsigma

    def rmsnorm_backward(grad_out, x, rsigma, weight):
        assert grad_out.is_contiguous() and grad_out.shape == x.shape
        normalized, scaled = x * rsigma, grad_out * weight
        grad_x = rsigma * (scaled - normalized * (scaled * normalized).mean(dim=-1, keepdim=True))
        return grad_x.to(x.dtype), (grad_out * normalized).flatten(end_dim=-2).sum(dim=0)

    module.rmsnorm_forward, module.rmsnorm_backward = rmsnorm_forward, rmsnorm_backward
    return module


def flux(version):
    """Flux 1.0.4 or 1.1.1. Like the real one, each operator reuses its output buffer."""
    module = ModuleType("flux")
    module.__version__, module.groups, module.layouts = version, [], set()

    def init_flux_shm(tp_group):
        assert tp_group not in module.groups, "shared memory is set up once"
        module.groups.append(tp_group)

    class Operator:
        def prepare(self, group, nnodes, rows, n_dim, input_dtype, output_dtype):
            assert group in module.groups and nnodes == 1
            assert input_dtype in (torch.float16, torch.bfloat16)
            self.group, self.n_dim, self.dtype = group, n_dim, input_dtype
            self.buffer = torch.empty(rows, n_dim, dtype=output_dtype or input_dtype)

        def matrix(self, input, weight, bias, transposed):
            """The weight as [K, N]."""
            assert bias is None, "in half precision a bias must be [M, N]"
            for tensor in (input, weight):
                assert tensor.ndim == 2 and tensor.is_contiguous() and tensor.dtype == self.dtype
            module.layouts.add(transposed)
            weight = weight if transposed else weight.T
            assert weight.shape == (input.shape[1], self.n_dim)
            return weight

        def gather(self, input, weight, gathered=None):
            assert input.shape == (len(self.buffer) // self.group.size(), self.k_dim)
            if gathered is None:
                gathered = input.new_empty(len(self.buffer), self.k_dim)
            dist.all_gather_into_tensor(gathered, input, group=self.group)
            return self.buffer.copy_(gathered @ weight)

    class AGKernel10(Operator):
        def __init__(
            self, tp_group, nnodes, full_m, n_dim, k_dim, input_dtype, output_dtype=None,
            transpose_weight=True, local_copy=False, ring_mode=None,
        ):  # fmt: skip
            self.prepare(tp_group, nnodes, full_m, n_dim, input_dtype, output_dtype)
            self.k_dim, self.transposed = k_dim, transpose_weight

        def forward(
            self, input, weight, bias=None, input_scale=None, weight_scale=None, output_scale=None,
            fast_accum=False,
        ):  # fmt: skip
            return self.gather(input, self.matrix(input, weight, bias, self.transposed))

    class AGKernel11(Operator):
        def __init__(
            self, tp_group, nnodes, full_m, n_dim, k_dim, input_dtype, output_dtype=None,
            use_pdl=False,
        ):  # fmt: skip
            self.prepare(tp_group, nnodes, full_m, n_dim, input_dtype, output_dtype)
            self.k_dim = k_dim

        def forward(
            self, input, weight, bias=None, output=None, input_scale=None, weight_scale=None,
            output_scale=None, fast_accum=False, transpose_weight=False, all_gather_option=None,
            gathered_input=None,
        ):  # fmt: skip
            weight = self.matrix(input, weight, bias, transpose_weight)
            return self.gather(input, weight, gathered_input)

    class GemmRS(Operator):
        def __init__(
            self, tp_group, nnodes, max_m, n_dim, input_dtype, output_dtype=None,
            transpose_weight=False, fuse_reduction=False,
        ):  # fmt: skip
            assert not fuse_reduction or input_dtype == torch.float16
            self.prepare(tp_group, nnodes, max_m, n_dim, input_dtype, output_dtype)
            self.transposed = transpose_weight

        def forward(
            self, input, weight, bias=None, input_scale=None, weight_scale=None, output_scale=None,
            fast_accum=False,
        ):  # fmt: skip
            assert len(input) <= len(self.buffer)
            total = input @ self.matrix(input, weight, bias, self.transposed)
            dist.all_reduce(total, group=self.group)
            share = total.chunk(self.group.size())[self.group.rank()]
            return self.buffer[: len(share)].copy_(share)

    module.init_flux_shm, module.GemmRS = init_flux_shm, GemmRS
    module.AGKernel = AGKernel10 if version.startswith("1.0") else AGKernel11
    return module


def build_roctracer(root):
    """A library under `root`, as under ROCM_PATH, whose `tracing` says whether it is started."""
    path = root / "lib/libroctracer64.so"
    path.parent.mkdir()
    source = "int tracing; void roctracer_start(void) { tracing++; } "
    source += "void roctracer_stop(void) { tracing--; }"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", path, "-"]
    subprocess.run(command, input=source, text=True, check=True)
    return ctypes.c_int.in_dll(ctypes.CDLL(path), "tracing")
