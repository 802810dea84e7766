"""Flash attention's algorithm on plain bf16 matrix products, for CPUs.

On processors with AVX-512 bf16 and no AMX, torch's own kernel runs bf16 no faster than fp32, at an
eighth of the rate of its matrix products. As in Megatron's `local` attention, scores are rounded
to bf16 and the softmax is taken in fp32.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_ext.launch import host

_TILE = 128


def beats_torch_kernel() -> bool:
    capabilities = torch.cpu.get_capabilities()
    lacks_only_amx = capabilities.get("avx512_bf16") and not capabilities.get("amx_bf16")
    return bool(lacks_only_amx and host.multiplies_natively(torch.bfloat16))


def tiled_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
) -> Tensor:
    """Takes and returns what `causal_attention` does."""
    batch, heads, queries, _ = query.shape
    groups, keys = key.shape[1:3]
    sharing = heads // groups
    # The heads that share a key head become its rows, position by position.
    rows = query.unflatten(1, (groups, sharing)).transpose(2, 3).flatten(2, 3)
    rows, key, value = (tensor.flatten(0, 1).contiguous() for tensor in (rows, key, value))
    output = _TiledAttention.apply(
        rows, key, value, scale, sharing, keys if window is None else window
    )
    return output.view(batch, groups, queries, sharing, -1).transpose(2, 3).flatten(1, 2)


class _Band:
    """Which rows see which keys."""

    def __init__(self, rows: int, keys: int, sharing: int, window: int) -> None:
        self.keys = keys
        self.sharing = sharing
        self.window = window
        self.first = keys - rows // sharing
        self.key_positions = torch.arange(keys, dtype=torch.float32)
        self.latest = self.key_positions[self.first :].repeat_interleave(sharing)
        self.earliest = self.latest - window

    def _rows(self, start: int, stop: int) -> slice:
        start = max(start, self.first)
        stop = min(stop, self.keys)
        return slice((start - self.first) * self.sharing, (stop - self.first) * self.sharing)

    def by_queries(self) -> Iterator[tuple[slice, slice]]:
        # The widest first, so that its memory serves all the others.
        for start in reversed(range(self.first, self.keys, _TILE)):
            yield (
                self._rows(start, start + _TILE),
                slice(max(0, start - self.window), start + _TILE),
            )

    def by_keys(self) -> Iterator[tuple[slice, slice]]:
        for start in range(max(0, self.first - self.window), self.keys, _TILE):
            yield self._rows(start, start + _TILE + self.window), slice(start, start + _TILE)

    def limits(self, rows: slice, columns: slice) -> tuple[Tensor, Tensor, Tensor]:
        return self.earliest[rows], self.latest[rows], self.key_positions[columns]


def _masked(
    scores: Tensor, scale: Tensor, earliest: Tensor, latest: Tensor, keys: Tensor
) -> Tensor:
    seen = (keys >= earliest[:, None]) & (keys <= latest[:, None])
    return torch.where(seen, scores.float() * scale, -torch.inf)


@torch.compile(dynamic=True)
def _softmax(scores: Tensor, scale: Tensor, *limits: Tensor) -> tuple[Tensor, Tensor]:
    logits = _masked(scores, scale, *limits)
    highest = logits.amax(dim=2, keepdim=True)
    weights = (logits - highest).exp()
    total = weights.sum(dim=2, keepdim=True)
    return (weights * total.reciprocal()).to(scores.dtype), total.log() + highest


@torch.compile(dynamic=True)
def _softmax_backward(
    scores: Tensor,
    grad_weights: Tensor,
    log_sum: Tensor,
    mean: Tensor,
    scale: Tensor,
    *limits: Tensor,
) -> tuple[Tensor, Tensor]:
    weights = (_masked(scores, scale, *limits) - log_sum).exp()
    grad_scores = weights * (grad_weights.float() - mean) * scale
    return weights.to(scores.dtype), grad_scores.to(scores.dtype)


@torch.compile(dynamic=True)
def _weighted_mean(output: Tensor, grad: Tensor) -> Tensor:
    return (output.float() * grad.float()).sum(dim=2, keepdim=True)


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, sharing: int, window: int
    ) -> Tensor:
        band = _Band(query.shape[1], key.shape[1], sharing, window)
        ctx.band = band
        ctx.scale = torch.tensor(scale)
        outputs = []
        log_sums = []
        for rows, columns in band.by_queries():
            scores = query[:, rows] @ key[:, columns].mT
            weights, log_sum = _softmax(scores, ctx.scale, *band.limits(rows, columns))
            outputs.append(weights @ value[:, columns])
            log_sums.append(log_sum)
        output = torch.cat(outputs[::-1], dim=1)
        ctx.save_for_backward(query, key, value, output, torch.cat(log_sums[::-1], dim=1))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sum = ctx.saved_tensors
        band = ctx.band
        grad = grad.contiguous()
        mean = _weighted_mean(output, grad)
        grad_query = torch.zeros_like(query, dtype=torch.float32)
        grad_key = torch.zeros_like(key)
        grad_value = torch.zeros_like(value)
        for rows, columns in band.by_keys():
            seeing = query[:, rows].contiguous()
            their_grad = grad[:, rows].contiguous()
            weights, grad_scores = _softmax_backward(
                seeing @ key[:, columns].mT,
                their_grad @ value[:, columns].mT,
                log_sum[:, rows].contiguous(),
                mean[:, rows].contiguous(),
                ctx.scale,
                *band.limits(rows, columns),
            )
            grad_value[:, columns] = weights.mT @ their_grad
            grad_key[:, columns] = grad_scores.mT @ seeing
            grad_query[:, rows] += grad_scores @ key[:, columns]
        return grad_query.to(query.dtype), grad_key, grad_value, None, None, None
