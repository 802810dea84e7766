"""Vendors' libraries in plain torch. They accept only the calls that the real ones accept."""

import sys
from contextlib import contextmanager
from types import ModuleType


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
