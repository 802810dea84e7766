"""The output projection and cross-entropy as one operation that never holds the whole logits.

The vocabulary is walked in tiles. The forward pass keeps three numbers per token, and the backward
pass computes each tile's logits again. That costs one more matrix product than keeping them, and
saves every pass over a buffer of tokens x vocabulary.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Logits held at once: what stays in a CPU's cache, and what keeps a GPU's launches rare.
_TILE_ELEMENTS = {"cpu": 2**22, "cuda": 2**27}
_TILE_ALIGNMENT = 128


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, group: dist.ProcessGroup | None = None
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether its label had the highest logit.

    `hidden` is `[tokens, hidden size]` and `labels` is `[tokens]`. With a `group`, `weight` is this
    rank's equal share of the vocabulary, and the caller sums `hidden`'s gradient over the group.
    """
    return _LinearCrossEntropy.apply(hidden, weight, labels, group)


def _tiles(tokens: int, weight: Tensor) -> Iterator[slice]:
    blocks = -(-len(weight) // _TILE_ALIGNMENT)
    widest = max(1, _TILE_ELEMENTS[weight.device.type] // (max(tokens, 1) * _TILE_ALIGNMENT))
    # Tiles of one width share one compiled kernel, so a slightly narrower divisor is better.
    divisors = (width for width in range(widest, widest // 2, -1) if blocks % width == 0)
    width = next(divisors, widest) * _TILE_ALIGNMENT
    for start in range(0, len(weight), width):
        yield slice(start, start + width)


def _is_label(logits: Tensor, labels: Tensor) -> Tensor:
    columns = torch.arange(logits.shape[1], device=logits.device, dtype=labels.dtype)
    return columns == labels[:, None]


@torch.compile
def _summarize(logits: Tensor, labels: Tensor) -> Tensor:
    """Per token: the highest logit, the log of the summed exponentials, and the label's logit."""
    logits = logits.float()
    highest = logits.amax(dim=1)
    log_sum = (logits - highest[:, None]).exp().sum(dim=1).log() + highest
    inside = (labels >= 0) & (labels < logits.shape[1])
    at_label = logits.gather(1, torch.where(inside, labels, 0)[:, None].long())[:, 0]
    return torch.stack([highest, log_sum, torch.where(inside, at_label, 0)])


def _merge(summaries: Tensor) -> Tensor:
    highest, log_sum, at_label = summaries.unbind(dim=1)
    return torch.stack([highest.amax(dim=0), log_sum.logsumexp(dim=0), at_label.sum(dim=0)])


@torch.compile
def _logits_gradient(logits: Tensor, labels: Tensor, log_sum: Tensor, grad: Tensor) -> Tensor:
    probabilities = (logits.float() - log_sum[:, None]).exp()
    error = torch.where(_is_label(logits, labels), probabilities - 1, probabilities)
    return (error * grad[:, None]).to(logits.dtype)


@torch.compile
def _accumulate(total: Tensor, part: Tensor) -> None:
    total += part


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, group: dist.ProcessGroup | None
    ) -> tuple[Tensor, Tensor]:
        labels = (labels - (group.rank() * len(weight) if group else 0)).int()
        summaries = [
            _summarize(hidden @ weight[tile].T, labels - tile.start)
            for tile in _tiles(len(hidden), weight)
        ]
        summary = _merge(torch.stack(summaries))
        if group and group.size() > 1:
            shares = [torch.empty_like(summary) for _ in range(group.size())]
            dist.all_gather(shares, summary, group=group)
            summary = _merge(torch.stack(shares))
        highest, log_sum, at_label = summary
        ctx.save_for_backward(hidden, weight, labels, log_sum)
        correct = at_label == highest
        ctx.mark_non_differentiable(correct)
        return log_sum - at_label, correct

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, labels, log_sum = ctx.saved_tensors
        grad = grad.contiguous()
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for tile in _tiles(len(hidden), weight):
            error = _logits_gradient(hidden @ weight[tile].T, labels - tile.start, log_sum, grad)
            _accumulate(grad_hidden, error @ weight[tile])
            if grad_weight is not None:
                torch.mm(error.T, hidden, out=grad_weight[tile])
        return grad_hidden.to(hidden.dtype), grad_weight, None, None
