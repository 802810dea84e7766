"""The loss of a stream of tokens, through a window that slides over it.

With a stride below its length, a window's first tokens are only context for the rest.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state

from megatron_ext.chat.conversations import Example
from megatron_ext.inference.model import LanguageModel

_NOTHING = Example(np.zeros(2, np.int32), np.zeros(2, bool))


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
class Measurement:
    """A score other than the loss."""

    value: float
    stderr: float | None = None


Measure = Callable[[LanguageModel], dict[str, Measurement]]
"""Every rank calls it."""


@dataclass
class Report:
    """What evaluate prints."""

    losses: dict[str, Score] = field(default_factory=dict)
    length: int = 0
    stride: int = 0
    measurements: dict[str, Measurement] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        def figures(each: Score) -> dict[str, float]:
            return {"loss": each.loss, "perplexity": each.perplexity, "tokens": each.tokens}

        result: dict[str, Any] = {}
        if self.losses:
            result |= figures(sum(self.losses.values(), Score()))
            result |= {"seq_length": self.length, "stride": self.stride}
            result["data"] = {name: figures(each) for name, each in self.losses.items()}
        if self.measurements:
            result["scores"] = {name: asdict(each) for name, each in self.measurements.items()}
        return result

    def lines(self) -> Iterator[str]:
        rows = list(self.losses.items())
        if len(rows) > 1:
            rows.append(("all", sum(self.losses.values(), Score())))
        for name, each in rows:
            yield (
                f"{name}: loss {each.loss:.4f}, perplexity {each.perplexity:.3f}, on "
                f"{each.tokens:,} tokens in windows of {self.length} with stride {self.stride}"
            )
        for name, found in self.measurements.items():
            spread = "" if found.stderr is None else f" +- {found.stderr:.4f}"
            yield f"{name}: {found.value:.4f}{spread}"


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


def score(
    model: LanguageModel,
    tokens: np.ndarray,
    windows: Windows,
    batch_size: int = 1,
    advance: Callable[[int], None] = lambda windows_done: None,
) -> Score:
    def window(index: int) -> Example:
        start, scored, end = windows.span(index)
        return Example(tokens[start : end + 1], np.arange(start, end + 1) > scored)

    return score_examples(model, window, range(len(windows)), batch_size, advance)


@torch.no_grad()
def score_examples(
    model: LanguageModel,
    example: Callable[[int], Example],
    numbers: range,
    batch_size: int,
    advance: Callable[[int], None],
) -> Score:
    """Of their answers. Data-parallel ranks share them, and all return the whole score."""
    group = parallel_state.get_data_parallel_group()
    totals = torch.zeros(2, dtype=torch.float64, device=model.device)
    step = batch_size * group.size()
    for first in range(0, len(numbers), step):
        batch = numbers[first : first + step]
        # A rank with none left still runs the model: the others may need its experts.
        examples = [example(number) for number in batch[group.rank() :: group.size()]]
        totals += _loss_and_count(model, examples or [_NOTHING])
        advance(len(batch))
    dist.all_reduce(totals, group=group)
    return Score(float(totals[0]), int(totals[1]))


def _padded(rows: list[np.ndarray], dtype: type, device: torch.device) -> torch.Tensor:
    tensors = [torch.from_numpy(row.astype(dtype)) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True).to(device)


def _loss_and_count(model: LanguageModel, examples: Sequence[Example]) -> torch.Tensor:
    batch = _padded([each.tokens for each in examples], np.int64, model.device)
    is_scored = _padded([each.is_answer[1:] for each in examples], bool, model.device)
    hidden = model.hidden(batch[:, :-1]).transpose(0, 1)[is_scored]
    labels = batch[:, 1:][is_scored]
    totals = torch.tensor([0, len(labels)], dtype=torch.float64, device=model.device)
    totals[0] = summed_loss(model, hidden, labels)
    return totals


def summed_loss(model: LanguageModel, hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    total = hidden.new_zeros((), dtype=torch.float64)
    for part in model.pieces(len(labels)):
        logits = model.project(hidden[part, None])[:, 0]
        total += F.cross_entropy(logits, labels[part], reduction="sum")
    return total
