"""How an option is declared: once, as a dataclass field whose docstring is its help.

The field also holds all else that is known of the option. Range checks, notes on idle flags,
restoring, comparing and rehearsing all read it from there.
"""

import math
from argparse import Namespace
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import Any, Self


class Role(Enum):
    """What a flag is to a checkpoint. --use-checkpoint-args restores all three kinds."""

    SHAPE = "shape"
    """It decides which weights there are, so another value is an error."""
    MEANING = "meaning"
    """It changes what the same weights compute, so another value gets a note."""
    RESTORED = "restored"
    """Another value is the user's business."""


class Use(Enum):
    """The commands that take a feature's option."""

    TRAIN = auto()
    INFERENCE = auto()
    EVALUATE = auto()
    EXPORT = auto()
    INSPECT = auto()


class InToy(Enum):
    DROPPED = auto()
    """A rehearsal goes without the flag, which concerns only the real run."""


@dataclass(frozen=True)
class Range:
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None

    def __contains__(self, value: Any) -> bool:
        return (
            (abs(value) < math.inf or value == self.at_most)  # NaN fails here too.
            and (self.at_least is None or value >= self.at_least)
            and (self.above is None or value > self.above)
            and (self.at_most is None or value <= self.at_most)
            and (self.below is None or value < self.below)
        )

    def __str__(self) -> str:
        if self == Range(at_least=0):
            return "0 or more"
        bounds = {
            name: bound for name, bound in vars(self).items() if bound not in (None, math.inf)
        }
        return " and ".join(f"{name.replace('_', ' ')} {bound:,}" for name, bound in bounds.items())


@dataclass(frozen=True)
class Facts:
    range: Range | None = None
    needs: tuple[str, ...] = ()
    checkpoint: Role | None = None
    toy: int | InToy | None = None
    uses: tuple[Use, ...] = (Use.TRAIN,)


def option(
    default: Any,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    needs: str | tuple[str, ...] = (),
    checkpoint: Role | str | None = None,
    toy: int | InToy | None = None,
    uses: tuple[Use, ...] = (Use.TRAIN,),
    **argparse_options: Any,
) -> Any:
    """A field with facts. A field that has only a default needs no call.

    Args:
        needs: Without one of these, the flag gets a note. Each is a dest, or `dest=value`.
        checkpoint: Whether the value is restored from a checkpoint, and compared with it.
        toy: The largest value in a rehearsal.
        uses: For a feature's option, the commands that take it.
    """
    bounds = Range(at_least, above, at_most, below)
    facts = Facts(
        range=None if bounds == Range() else bounds,
        needs=(needs,) if isinstance(needs, str) else needs,
        checkpoint=Role(checkpoint) if checkpoint else None,
        toy=toy,
        uses=uses,
    )
    metadata = {"facts": facts, "argparse_meta": argparse_options}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class Options:
    @classmethod
    def facts(cls) -> dict[str, Facts]:
        """By dest."""
        return {each.name: each.metadata.get("facts", Facts()) for each in fields(cls)}

    @classmethod
    def from_args(cls, args: Namespace) -> Self:
        """An option that this command does not take has its default."""
        return cls(**{dest: getattr(args, dest) for dest in cls.facts() if hasattr(args, dest)})


def flag_of(dest: str) -> str:
    return "--" + dest.replace("_", "-")
