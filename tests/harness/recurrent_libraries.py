"""Stand-ins for flash-linear-attention and mamba-ssm: their signatures, and a token at a time."""

import importlib.machinery
import itertools
import sys
import types
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.nn.functional as F


def _spans(rows, cu_seqlens):
    assert cu_seqlens is None or len(rows) == 1
    bounds = [0, rows.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
    return itertools.starmap(slice, itertools.pairwise(bounds))


def causal_conv1d(
    x, weight, bias, activation, initial_state=None, output_final_state=False, cu_seqlens=None
):
    assert activation == "silu" and initial_state is None
    padded = (F.pad(x[:, span].mT, (weight.shape[1] - 1, 0)) for span in _spans(x, cu_seqlens))
    outputs = [F.conv1d(each, weight[:, None], bias, groups=len(weight)) for each in padded]
    return F.silu(torch.cat(outputs, dim=2)).mT, None


def l2norm(x, eps=1e-6):
    return x * (x.square().sum(dim=-1, keepdim=True) + eps).rsqrt()


def chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    cu_seqlens=None,
):
    assert initial_state is None and not use_qk_l2norm_in_kernel
    outputs = []
    for span in _spans(q, cu_seqlens):
        state = q.new_zeros(len(q), *k.shape[2:], v.shape[3])
        for t in range(span.start, span.stop):
            state = state * g[:, t, :, None, None].exp()
            error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
            state = state + torch.einsum("bhk,bhv,bh->bhkv", k[:, t], error, beta[:, t])
            outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state) * q.shape[3] ** -0.5)
    return torch.stack(outputs, dim=1), None


def mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, *, initial_states, return_final_states):
    assert initial_states is None and return_final_states
    writes, reads = (each.repeat_interleave(x.shape[2] // B.shape[2], dim=2) for each in (B, C))
    state, outputs = x.new_zeros(len(x), *x.shape[2:], B.shape[3]), []
    for t in range(x.shape[1]):
        new = torch.einsum("bh,bhp,bhn->bhpn", dt[:, t], x[:, t], writes[:, t])
        state = (dt[:, t] * A).exp()[..., None, None] * state + new
        outputs.append(torch.einsum("bhpn,bhn->bhp", state, reads[:, t]))
    return torch.stack(outputs, dim=1), state


@contextmanager
def recurrent_libraries():
    """Gives the set of the libraries whose scans have been called, once the block has ended."""
    from megatron.core.ssm.gated_delta_net import common, gdn

    scans = {
        "fla": mock.Mock(wraps=chunk_gated_delta_rule),
        "mamba_ssm": mock.Mock(wraps=mamba_chunk_scan_combined),
    }
    modules = {}
    for name in ("fla", "mamba_ssm", "mamba_ssm.ops.triton.ssd_combined"):
        modules[name] = types.ModuleType(name)
        modules[name].__spec__ = importlib.machinery.ModuleSpec(name, None)
        modules[name].mamba_chunk_scan_combined = scans["mamba_ssm"]
    called = set()
    with ExitStack() as stack:
        sys.modules.update(modules)
        for name in modules:
            stack.callback(sys.modules.pop, name)
        stack.enter_context(mock.patch.multiple(common, HAVE_FLA=True, l2norm=l2norm))
        kernels = {"causal_conv1d": causal_conv1d, "chunk_gated_delta_rule": scans["fla"]}
        stack.enter_context(mock.patch.multiple(gdn, **kernels))
        yield called
    called.update(name for name in scans if scans[name].called)
