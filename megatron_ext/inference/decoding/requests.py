"""What the engine is asked for, and how far it has come."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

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


@dataclass
class Request:
    prompt: list[int]
    limit: int
    """The most new tokens."""
    seeds: list[int]
    """One for each continuation."""
    rows: list[Row] = field(default_factory=list)
    """Empty while it waits."""

    @property
    def is_finished(self) -> bool:
        return bool(self.rows) and all(row.is_finished for row in self.rows)
