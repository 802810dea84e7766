"""What the engine is asked for, and how far it has come."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from megatron_ext.inference.decoding.phrases import Progress
from megatron_ext.inference.options import SamplingOptions
from megatron_ext.inference.scoring import TokenScore

StopCheck = Callable[[list[int]], bool]
"""Whether a continuation, given as its tokens, has reached a stop string."""


@dataclass
class Row:
    """One continuation of a prompt."""

    prompt: list[int]
    limit: int
    random: torch.Generator
    """Its own, so that what it draws does not depend on the other rows."""
    tokens: list[int] = field(default_factory=list)
    """The new ones, with the token that ended the text, if one did."""
    is_finished: bool = False
    options: SamplingOptions | None = None
    top_count: int | None = None
    """These two are its request's."""
    scores: list[TokenScore] = field(default_factory=list)
    """With a `top_count`: those of `tokens`, before any penalty or temperature."""


@dataclass(eq=False)
class Request:
    prompt: list[int]
    limit: int
    """The most new tokens."""
    seeds: list[int]
    """One for each continuation."""
    options: SamplingOptions | None = None
    """In place of the engine's."""
    phrases: Progress = field(default_factory=Progress)
    """Those that a beam search must bring in."""
    top_count: int | None = None
    """If set, each new token is scored, beside so many of the likeliest."""
    scores_prompt: bool = False
    prompt_scores: list[TokenScore] = field(default_factory=list)
    """With `scores_prompt`: those of all its tokens but the first, by the main model."""
    rows: list[Row] = field(default_factory=list)
    """Empty while it waits."""

    @property
    def is_finished(self) -> bool:
        return bool(self.rows) and all(row.is_finished for row in self.rows)


@dataclass(frozen=True)
class Hypothesis:
    tokens: list[int]
    """The new ones, with the token that ended the text, if one did."""
    score: float | None = None
