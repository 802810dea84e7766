"""Megatron's table of optimizers beyond Adam and SGD: filling it, and adding to it."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from megatron_ext.compat.patch import Patch
from megatron_ext.errors import UsageError, reporting_mistakes

_TABLE = "megatron.core.optimizer.emerging_optimizers"
_OLD_SOAP = "emerging_optimizers.legacy_soap"


def emerging_optimizers() -> list[Patch]:
    """Megatron 0.21 imports SOAP from where no release has it, and then gives up on all of them."""
    table = importlib.import_module(_TABLE)
    if not table.HAVE_EMERGING_OPTIMIZERS:
        sys.modules.setdefault(_OLD_SOAP, importlib.import_module("emerging_optimizers.soap"))
        importlib.reload(table)
    reason = f"Megatron takes emerging-optimizers for absent if it has no {_OLD_SOAP}."
    return _with_table(table, "emerging-optimizers", reason)


def own_optimizer(name: str, build: Callable[..., Any]) -> list[Patch]:
    """As an entry of that table, it gets Megatron's mixed precision and checkpoints."""
    table = importlib.import_module(_TABLE)
    entry = table.EmergingOptimizerEntry(
        optimizer_cls=lambda groups, config: _checked(name, build(groups, config)),
        init_state_fn=_make_state,
        config_to_kwargs=lambda config, *_: {"config": config},
        default_param_overrides={},
    )
    reason = "The table of optimizers is private, and is only read with emerging-optimizers."
    with_entry = Patch(
        "own-optimizer", reason, f"{_TABLE}:_EMERGING_OPTIMIZERS", lambda own: own | {name: entry}
    )
    return [with_entry, *_with_table(table, "own-optimizer", reason)]


def _checked(name: str, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Its first step shows whether it can be saved, which may be hours before that is tried."""

    def check(*_: Any) -> None:
        handle.remove()
        for parameter, state in optimizer.state.items():
            for key, value in state.items():
                if key != "step" and getattr(value, "shape", None) != parameter.shape:
                    with reporting_mistakes():  # Here, since a script has nothing that would.
                        raise UsageError(
                            f"--optimizer {name} keeps {key}, which does not have its parameter's "
                            "shape. Megatron's checkpoints can hold only such state, and step."
                        )

    handle = optimizer.register_step_post_hook(check)
    return optimizer


def _with_table(table: Any, name: str, reason: str) -> list[Patch]:
    """The package that builds optimizers has its own references to these two."""
    package = "megatron.core.optimizer"
    return [
        Patch(name, reason, f"{package}:HAVE_EMERGING_OPTIMIZERS", lambda _: True),
        Patch(
            name, reason, f"{package}:_EMERGING_OPTIMIZERS", lambda _: table._EMERGING_OPTIMIZERS
        ),
    ]


@torch.no_grad()
def _make_state(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A checkpoint loads into state that exists, and torch's optimizers make it in a first step."""
    if any(optimizer.state.values()):
        return
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    before = [(each.clone(), each.grad) for each in parameters]
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for parameter, (value, gradient) in zip(parameters, before, strict=True):
        parameter.copy_(value)
        parameter.grad = gradient
