"""What the checker finds out about a form. It is plain data, since it crosses between processes."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Row:
    """One text of the data."""

    file: str
    number: int
    tokens: int
    trained: int
    stretches: list[tuple[str, bool]]
    """Its parts, each with whether it is trained."""
    is_cut: bool
    """Whether only its end is here."""


@dataclass
class Verdict:
    errors: list[str]
    notices: list[str] = field(default_factory=list)
    words: list[str] = field(default_factory=list)
    """The flags that were judged, which are those that Start runs."""
    folder: str = ""
    """Of a run on this machine."""
    save: str = ""
    processes: int = 1
    on_cpu: bool = False
    steps: int | None = None
    tokens_per_step: int | None = None
    values: dict[str, Any] = field(default_factory=dict)
    """By field: what the run would use."""
    config: str = ""
    rows: list[Row] = field(default_factory=list)
    plan: dict[str, Any] | None = None
    """As `plan --json` prints it."""
    why_no_plan: str = ""
    """Of a command without errors."""
    plan_words: list[str] = field(default_factory=list)
    layouts: list[dict[str, Any]] | None = None
    """`None` until they have been searched for."""

    @property
    def memory(self) -> dict[str, Any] | None:
        """The plan's stages, with the run's own kernels."""
        return self.plan["memory"].get(self.plan["kernels"]) if self.plan else None

    @property
    def fits(self) -> bool:
        return self.memory is None or self.memory["fits"]

    @property
    def is_ok(self) -> bool:
        return not self.errors and self.fits
