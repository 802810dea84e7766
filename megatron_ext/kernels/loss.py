"""The output projection and cross-entropy as one operation that never holds the whole logits.

Tokens are taken a tile at a time. A training loss is a masked sum of the tokens' losses, so its
gradient is known, up to one factor, while each tile's logits are still at hand. It is computed
then, and the backward pass only scales it. Any other loss is right too, at the cost of a second
pass.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.compat import devices

# Logits held at once: what stays in a CPU's cache, and what keeps a GPU's launches rare.
_TILE_ELEMENTS = {"cpu": 2**24, "cuda": 2**28}
# The weight's gradient is rounded to its own precision once per tile. With a GPU's one to four
# tiles, its error in bf16 stays below twice that of Megatron's own loss.
_MOST_TILES = 16
_ROWS_AT_A_TIME = 32  # So that few shapes occur, for each of which oneDNN builds a kernel.

_is_masked_sum = ContextVar("is_masked_sum", default=False)


@contextmanager
def as_masked_sum(is_promised: bool = True) -> Iterator[None]:
    """Promises that losses computed here are only ever weighed by their masks, and summed."""
    token = _is_masked_sum.set(is_promised)
    try:
        yield
    finally:
        _is_masked_sum.reset(token)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    mask: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether its label had the highest logit.

    `hidden` is `[tokens, hidden size]`. `labels` and `mask` are `[tokens]`. The mask is not
    applied: it says how the caller will weigh the losses. With a `group`, `weight` is this rank's
    equal share of the vocabulary, and the caller sums `hidden`'s gradient over the group.
    """
    trains = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    # In fp16, a gradient underflows unless it already carries the loss scale.
    anticipates_gradient = trains and hidden.dtype != torch.half
    expected = mask.float() if anticipates_gradient and mask is not None else None
    first_row = group.rank() * len(weight) if group else 0
    labels = (labels - first_row).int()
    if mask is None or devices.is_cuda(hidden.device) or not _is_masked_sum.get() or mask.all():
        return _LinearCrossEntropy.apply(hidden, weight, labels, expected, group)
    # Prompts and padding are left out. A GPU would have to be waited for to learn which they are.
    count = _ROWS_AT_A_TIME * math.ceil(max(1, int(mask.count_nonzero())) / _ROWS_AT_A_TIME)
    kept = (mask == 0).argsort(stable=True)[:count]
    expected = None if expected is None else expected[kept]
    results = _LinearCrossEntropy.apply(hidden[kept], weight, labels[kept], expected, group)
    losses, correct = (each.new_zeros(len(mask)).index_copy(0, kept, each) for each in results)
    return losses, correct


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        expected: Tensor | None,
        group: Any,
    ) -> tuple[Tensor, Tensor]:
        ctx.group = group
        ctx.is_masked_sum = _is_masked_sum.get() and devices.is_cuda(hidden.device)
        summary, ctx.gradients = _sweep(
            hidden, weight, labels, expected, group, ctx.needs_input_grad[1]
        )
        ctx.save_for_backward(hidden, weight, labels, expected)
        highest, log_sum, at_label = summary
        correct = at_label == highest
        ctx.mark_non_differentiable(correct)
        return log_sum - at_label, correct

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels, expected = ctx.saved_tensors
        gradients = ctx.gradients
        ctx.gradients = None  # They are scaled in place, so they serve only one backward pass.
        factor = None if gradients is None else _ratio(grad, expected, ctx.is_masked_sum)
        if factor is not None:
            gradients = [each if each is None else each.mul_(factor) for each in gradients]
        else:
            _, gradients = _sweep(
                hidden, weight, labels, grad.contiguous(), ctx.group, ctx.needs_input_grad[1]
            )
        return *gradients, None, None, None


def _ratio(actual: Tensor, expected: Tensor, is_promised: bool) -> Tensor | float | None:
    """The number that turns `expected` into `actual`, if there is one."""
    factor = (actual * expected).sum() / expected.square().sum().clamp(min=1e-30)
    fits = torch.isclose(actual, factor * expected, rtol=1e-5, atol=0).all()
    if is_promised:
        # A broken promise then stops the run as a NaN does, and never trains wrongly.
        # Without a dimension, the factor would be rounded to the gradient's precision.
        return torch.where(fits, factor, torch.nan)[None]
    return float(factor) if fits else None


def tile_tokens(tokens: int, vocabulary: int, device: torch.device | str) -> int:
    """The tokens in one tile."""
    elements = _TILE_ELEMENTS["cuda" if devices.is_cuda(device) else "cpu"]
    tiles = min(_MOST_TILES, math.ceil(tokens * vocabulary / elements))
    return math.ceil(tokens / tiles)


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    grad: Tensor | None,
    group: dist.ProcessGroup | None,
    trains_weight: bool,
) -> tuple[Tensor, Any]:
    """All tokens' summaries, and, given the losses' `grad`, the gradients of hidden and weight."""
    size = tile_tokens(len(hidden), len(weight), hidden.device)
    grad_hidden = torch.empty_like(hidden)
    grad_weight = torch.empty_like(weight) if grad is not None and trains_weight else None
    summaries = []
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        logits = hidden[rows] @ weight.T
        summary = _summarize_across(group, logits, labels[rows])
        summaries.append(summary)
        if grad is not None:
            log_sum = summary[1]
            _to_gradient(logits, labels[rows], log_sum, grad[rows])
            grad_hidden[rows] = logits @ weight
        if grad_weight is not None:
            # With a beta of 0, the first tile overwrites what the empty tensor holds.
            grad_weight.addmm_(logits.T, hidden[rows], beta=int(start > 0))
        del logits  # The next tile takes their place.
    gradients = None if grad is None else (grad_hidden, grad_weight)
    return torch.cat(summaries, dim=1), gradients


def _summarize_across(group: dist.ProcessGroup | None, logits: Tensor, labels: Tensor) -> Tensor:
    """Per token: the highest logit, the log of the summed exponentials, and the label's logit."""
    inside = (labels >= 0) & (labels < logits.shape[1])
    at_label = logits.gather(1, (labels * inside).long()[:, None])[:, 0]
    summary = torch.stack([*_normalizer(logits), torch.where(inside, at_label.float(), 0)])
    if group is None or group.size() == 1:
        return summary
    shares = [torch.empty_like(summary) for _ in range(group.size())]
    dist.all_gather(shares, summary, group=group)
    highest, log_sum, at_label = torch.stack(shares, dim=1)
    return torch.stack([highest.amax(dim=0), log_sum.logsumexp(dim=0), at_label.sum(dim=0)])


@torch.compile
def _normalizer(logits: Tensor) -> tuple[Tensor, Tensor]:
    highest = logits.float().amax(dim=1)
    return highest, (logits.float() - highest[:, None]).exp().sum(dim=1).log() + highest


@torch.compile
def _to_gradient(logits: Tensor, labels: Tensor, log_sum: Tensor, grad: Tensor) -> None:
    probabilities = (logits.float() - log_sum[:, None]).exp()
    columns = torch.arange(logits.shape[1], device=logits.device, dtype=labels.dtype)
    error = torch.where(columns == labels[:, None], probabilities - 1, probabilities)
    logits.copy_(error * grad[:, None])
