"""The loss of a stream of tokens, through a window that slides over it.

With a stride below its length, a window's first tokens are only context for the rest.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state

from megatron_ext.inference.model import LanguageModel

_LOGITS_AT_ONCE = 2**24


@dataclass(frozen=True)
class Score:
    total_loss: float = 0.0
    tokens: int = 0

    def __add__(self, other: "Score") -> "Score":
        return Score(self.total_loss + other.total_loss, self.tokens + other.tokens)

    @property
    def loss(self) -> float:
        return self.total_loss / self.tokens

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))  # Not much more overflows a float.


@dataclass(frozen=True)
class Windows:
    """Each token but the first is scored once, in the first window that reaches it."""

    tokens: int
    length: int
    stride: int

    def __len__(self) -> int:
        return 1 + max(0, math.ceil((self.tokens - 1 - self.length) / self.stride))

    def span(self, index: int) -> tuple[int, int, int]:
        """Where a window's inputs start, where its scored inputs start, and where both end."""
        start = index * self.stride
        scored = start + self.length - self.stride if index else 0
        return start, scored, min(start + self.length, self.tokens - 1)


@torch.no_grad()
def score(
    model: LanguageModel,
    tokens: np.ndarray,
    windows: Windows,
    batch_size: int = 1,
    advance: Callable[[int], None] = lambda windows_done: None,
) -> Score:
    """Data-parallel ranks share the windows, and all return the whole score."""
    group = parallel_state.get_data_parallel_group()
    totals = torch.zeros(2, dtype=torch.float64, device=model.device)
    step = batch_size * group.size()
    for first in range(0, len(windows), step):
        indices = range(first, min(first + step, len(windows)))
        # A rank with no window left still runs the model: the others may need its experts.
        spans = [windows.span(index) for index in indices[group.rank() :: group.size()]]
        totals += _loss_and_count(model, tokens, spans or [(0, 1, 1)])
        advance(len(indices))
    dist.all_reduce(totals, group=group)
    return Score(float(totals[0]), int(totals[1]))


def _loss_and_count(
    model: LanguageModel, tokens: np.ndarray, spans: Sequence[tuple[int, int, int]]
) -> torch.Tensor:
    rows = [torch.from_numpy(tokens[start : end + 1].astype(np.int64)) for start, _, end in spans]
    batch = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(model.device)
    is_scored = torch.zeros_like(batch[:, 1:], dtype=torch.bool)
    for row, (start, scored, end) in zip(is_scored, spans, strict=True):
        row[scored - start : end - start] = True
    hidden = model.hidden(batch[:, :-1]).transpose(0, 1)[is_scored]
    labels = batch[:, 1:][is_scored]
    # The logits of a whole batch can be larger than the model, so they are made in pieces.
    size = max(1, _LOGITS_AT_ONCE // model.vocabulary)
    totals = torch.tensor([0, len(labels)], dtype=torch.float64, device=model.device)
    for first in range(0, len(labels), size):
        logits = model.project(hidden[first : first + size, None])[:, 0]
        totals[0] += F.cross_entropy(logits, labels[first : first + size], reduction="sum")
    return totals
