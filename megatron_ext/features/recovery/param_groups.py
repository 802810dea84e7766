"""A resumed optimizer takes its state from the checkpoint, and its settings from the flags.

Megatron knows a stored group of weights by its settings, the rate among them, so it finds none
after a change of rate. Where it does find one, the stored betas silently replace the flags'.
"""

from collections.abc import Iterator
from typing import Any

from megatron.core.optimizer.optimizer import get_param_group_identifier_tuple

_RATES = ("max_lr", "min_lr")
_SETTINGS = (*_RATES, "betas", "eps", "momentum")

Group = dict[str, Any]


class GroupSettings:
    def __init__(self, optimizer: Any) -> None:
        """It must come before the load."""
        self.parts = list(parts_of(optimizer))
        self.settings = [
            [{key: group[key] for key in _SETTINGS if key in group} for group in part.param_groups]
            for part in self.parts
        ]
        for part in self.parts:
            _load_whatever_the_rates(part)

    def restore(self) -> None:
        for part, settings in zip(self.parts, self.settings, strict=True):
            for group, own in zip(part.param_groups, settings, strict=True):
                group.update(own)


def parts_of(optimizer: Any) -> Iterator[Any]:
    if hasattr(optimizer, "chained_optimizers"):
        for part in optimizer.chained_optimizers:
            yield from parts_of(part)
    elif not optimizer.is_stub_optimizer:
        yield optimizer


def _load_whatever_the_rates(part: Any) -> None:
    load = part.load_state_dict

    def load_state_dict(state: dict[str, Any]) -> None:
        stored = list(state.get("optimizer", state).get("param_groups", []))
        for group in part.param_groups:
            # Groups that differ in nothing but their rates are in the same order in both.
            fitting = [n for n, each in enumerate(stored) if _kind(each) == _kind(group)]
            if fitting:
                stored.pop(fitting[0]).update({key: group[key] for key in _RATES if key in group})
        load(state)

    part.load_state_dict = load_state_dict


def _kind(group: Group) -> tuple[Any, ...]:
    return get_param_group_identifier_tuple(group | dict.fromkeys(_RATES, 0.0))
