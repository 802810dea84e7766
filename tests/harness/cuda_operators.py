"""CPU kernels for the operators that torch has only on CUDA, under torch's own schemas.

They follow FlashAttention-2's definitions. `scripts/gpu_check.sh kernels` runs the real ones.
"""

import itertools
from contextlib import contextmanager

import torch


def _segments(query, key, query_starts, key_starts, most_queries, most_keys, is_causal, options):
    """Each segment's rows of queries and of keys, and its masked scores, `[heads, rows, rows]`."""
    assert query.shape[2] % 8 == 0 and query_starts.dtype == key_starts.dtype == torch.int32
    assert (query_starts[-1], key_starts[-1]) == (len(query), len(key))
    assert is_causal or options["window_size_right"] == 0
    pairs = (itertools.pairwise(starts.tolist()) for starts in (query_starts, key_starts))
    for (first, last), (start, stop) in zip(*pairs, strict=True):
        assert last - first <= most_queries and stop - start <= most_keys
        scores = _by_head(query[first:last]) @ _by_head(key[start:stop], query).mT
        distance = torch.arange(stop - (last - first), stop)[:, None] - torch.arange(start, stop)
        hidden = distance < 0
        if options["window_size_left"] >= 0:
            hidden |= distance > options["window_size_left"]
        scores = (scores * options["scale"]).masked_fill(hidden, -torch.inf)
        yield slice(first, last), slice(start, stop), scores


def _by_head(rows, query=None):
    sharing = 1 if query is None else query.shape[1] // rows.shape[1]
    wide = torch.promote_types(rows.dtype, torch.float32)
    return rows.to(wide).repeat_interleave(sharing, dim=1).transpose(0, 1)


def _forward(query, key, value, *rest, **options):
    *layout, dropout, is_causal, _ = rest
    if dropout:
        raise NotImplementedError("the stand-in has no dropout")
    assert query.shape[2] == value.shape[2]
    outputs, log_sums = [], []
    for _, keys, scores in _segments(query, key, *layout, is_causal, options):
        outputs.append(scores.softmax(dim=2) @ _by_head(value[keys], query))
        log_sums.append(scores.logsumexp(dim=2))
    output = torch.cat(outputs, dim=1).transpose(0, 1).to(query.dtype).contiguous()
    return output, torch.cat(log_sums, dim=1), torch.empty(2), torch.empty(0), torch.empty(0)


def _backward(grad, query, key, value, output, log_sum, *rest, **options):
    """Like the kernel, it trusts the output and the log-sum that it is given."""
    *layout, _, is_causal, _, _ = rest
    grads = [torch.full_like(each, torch.nan) for each in (query, key, value)]

    def over_shared_heads(by_head):
        return by_head.unflatten(0, (key.shape[1], -1)).sum(dim=1).transpose(0, 1)

    for rows, keys, scores in _segments(query, key, *layout, is_causal, options):
        weights, their_grad = (scores - log_sum[:, rows, None]).exp(), _by_head(grad[rows])
        mean = (their_grad * _by_head(output[rows])).sum(dim=2, keepdim=True)
        grad_weights = their_grad @ _by_head(value[keys], query).mT
        grad_scores = weights * (grad_weights - mean) * options["scale"]
        grads[0][rows] = (grad_scores @ _by_head(key[keys], query)).transpose(0, 1)
        grads[1][keys] = over_shared_heads(grad_scores.mT @ _by_head(query[rows]))
        grads[2][keys] = over_shared_heads(weights.mT @ their_grad)
    return tuple(grads)


def _addmm(summand, left, right, out_dtype, *, out):
    return out.copy_(summand + left.to(out_dtype) @ right.to(out_dtype))


@contextmanager
def cuda_operators():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        library.impl("addmm.dtype_out", _addmm, "CPU")
        yield
