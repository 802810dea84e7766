"""Steps that make no update: calling one off, and going on after it."""

import math
from typing import Any


class UpdateGuard:
    """Calls off an update whose gradient is not finite. Every rank has the same norm."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.measure = optimizer.get_grad_norm
        self.update = optimizer.step_with_ready_grads
        self.norm: Any = None
        self.has_refused = False
        self.had_no_gradient = False
        optimizer.get_grad_norm = self._measure
        optimizer.step_with_ready_grads = self._update_if_finite

    def _measure(self, *args: Any, **options: Any) -> Any:
        self.norm = self.measure(*args, **options)
        return self.norm

    def _update_if_finite(self) -> bool:
        # Most of Megatron's optimizers have just measured it, for their clipping.
        norm = self.measure() if self.norm is None else self.norm
        self.norm = None
        self.had_no_gradient = bool(norm == 0)
        apart = getattr(self.optimizer, "grad_norms_by_group", {}).values()
        self.has_refused = not all(math.isfinite(each or 0) for each in (norm, *apart))
        return False if self.has_refused else self.update()

    def take_refusal(self) -> bool:
        has_refused, self.has_refused, self.norm = self.has_refused, False, None
        return has_refused


def tolerate_repeated_hooks(chunks: list[Any]) -> None:
    """With --overlap-param-gather, Megatron turns its hooks on after the first update.

    If a validation comes before that, it removes hooks that are not there, and adds them twice.
    """
    for chunk in chunks:
        if hasattr(chunk, "remove_forward_pre_hook_handles"):
            _make_idempotent(chunk)


def _make_idempotent(chunk: Any) -> None:
    enable, disable = chunk.enable_forward_pre_hook, chunk.disable_forward_pre_hook

    def enable_once() -> None:
        if not chunk.remove_forward_pre_hook_handles:
            enable()

    def disable_once(param_sync: bool = True) -> None:
        if chunk.remove_forward_pre_hook_handles:
            disable(param_sync=param_sync)

    chunk.enable_forward_pre_hook, chunk.disable_forward_pre_hook = enable_once, disable_once
