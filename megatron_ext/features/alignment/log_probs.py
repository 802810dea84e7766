"""The output projection and the softmax as one operation that never holds the whole logits.

Unlike the loss of pretraining, it takes a temperature, leaves out the rows that only pad the
vocabulary, and gives entropies too. So it scores an answer exactly as the answer was sampled.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.kernels.loss import tile_tokens

_NEVER = -1e30  # A padding row's logit. An infinite one would make its term of the entropy NaN.


def log_probs_and_entropies(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    vocabulary: int,
    temperature: float = 1.0,
    group: dist.ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """Both are `[tokens]`, in fp32. `hidden` is `[tokens, hidden size]`.

    With a `group`, `weight` is this rank's equal share of the rows, and the caller sums `hidden`'s
    gradient over the group.
    """
    first_row = group.rank() * len(weight) if group else 0
    is_token = torch.arange(len(weight), device=weight.device) < vocabulary - first_row
    coldness = hidden.new_full((), 1 / temperature, dtype=torch.float32)
    return _LogProbs.apply(hidden, weight, labels - first_row, is_token, coldness, group)


def _tiles(hidden: Tensor, weight: Tensor) -> list[slice]:
    size = tile_tokens(len(hidden), len(weight), hidden.device)
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        is_token: Tensor,
        coldness: Tensor,
        group: Any,
    ) -> tuple[Tensor, Tensor]:
        summaries = []
        for rows in _tiles(hidden, weight):
            ctx.logits = None  # The next tile takes their place. The last serves the backward pass.
            ctx.logits = hidden[rows] @ weight.T
            summaries.append(_summary(ctx.logits, labels[rows], is_token, coldness))
        log_sum, mean, at_label = _across(group, torch.cat(summaries, dim=1))
        ctx.save_for_backward(hidden, weight, labels, is_token, coldness, log_sum, mean)
        return at_label - log_sum, log_sum - mean

    @staticmethod
    def backward(ctx: Any, of_log_probs: Tensor, of_entropies: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels, is_token, coldness, log_sum, mean = ctx.saved_tensors
        per_token = torch.stack([log_sum, mean, of_log_probs, of_entropies], dim=1)
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for done, rows in enumerate(reversed(_tiles(hidden, weight))):
            logits = hidden[rows] @ weight.T if ctx.logits is None else ctx.logits
            ctx.logits = None
            _to_gradient(logits, labels[rows], is_token, coldness, per_token[rows])
            grad_hidden[rows] = logits @ weight
            if grad_weight is not None:
                # With a beta of 0, the first tile overwrites what the empty tensor holds.
                grad_weight.addmm_(logits.T, hidden[rows], beta=min(done, 1))
            del logits
        return grad_hidden, grad_weight, None, None, None, None


def _summary(logits: Tensor, labels: Tensor, is_token: Tensor, coldness: Tensor) -> Tensor:
    """Per token: the log of the summed exponentials, the expected logit, and the label's logit."""
    inside = (labels >= 0) & (labels < logits.shape[1])
    at_label = logits.gather(1, (labels * inside)[:, None])[:, 0].float() * coldness
    return torch.stack([*_moments(logits, is_token, coldness), torch.where(inside, at_label, 0)])


def _across(group: dist.ProcessGroup | None, summary: Tensor) -> tuple[Tensor, ...]:
    if group is None or group.size() == 1:
        return summary.unbind()
    shares = [torch.empty_like(summary) for _ in range(group.size())]
    dist.all_gather(shares, summary, group=group)
    log_sums, means, at_label = torch.stack(shares, dim=1)
    mean = (log_sums.softmax(dim=0) * means).sum(dim=0)
    return log_sums.logsumexp(dim=0), mean, at_label.sum(dim=0)


@torch.compile(dynamic=True)
def _moments(logits: Tensor, is_token: Tensor, coldness: Tensor) -> tuple[Tensor, Tensor]:
    scaled = torch.where(is_token, logits.float() * coldness, _NEVER)
    highest = scaled.amax(dim=1)
    below = scaled - highest[:, None]
    odds = below.exp()
    total = odds.sum(dim=1)
    return highest + total.log(), highest + (odds * below).sum(dim=1) / total


@torch.compile(dynamic=True)
def _to_gradient(
    logits: Tensor, labels: Tensor, is_token: Tensor, coldness: Tensor, per_token: Tensor
) -> None:
    log_sum, mean, of_log_prob, of_entropy = per_token.split(1, dim=1)
    scaled = logits.float() * coldness
    probabilities = torch.where(is_token, (scaled - log_sum).exp(), 0)
    gradient = probabilities * (of_entropy * (mean - scaled) - of_log_prob)
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    logits.copy_(torch.where(is_label, gradient + of_log_prob, gradient) * coldness)
