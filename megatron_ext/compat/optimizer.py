"""Replacements for the optimizer code that Megatron falls back to without TE or Apex."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.utils import local_multi_tensor_l2_norm, local_multi_tensor_scale

# How this process runs Adam. A checkpoint written by another one has no say in that.
_KERNEL_CHOICES = ("fused", "foreach", "capturable")


def with_resumable_adam(build_optimizer: Callable[..., Any]) -> Callable[..., Any]:
    def build(*args: Any, **kwargs: Any) -> Any:
        optimizer = build_optimizer(*args, **kwargs)
        for adam in _torch_adams(optimizer):
            adam.register_load_state_dict_pre_hook(_adopt_saved_state)
        return optimizer

    return build


def with_fused_adam(build_optimizer: Callable[..., Any]) -> Callable[..., Any]:
    def build(*args: Any, **kwargs: Any) -> Any:
        optimizer = build_optimizer(*args, **kwargs)
        for adam in _torch_adams(optimizer):
            for group in adam.param_groups:
                group["fused"] = True
        return optimizer

    return build


def _torch_adams(optimizer: Any) -> Iterator[torch.optim.Optimizer]:
    if hasattr(optimizer, "chained_optimizers"):
        for part in optimizer.chained_optimizers:
            yield from _torch_adams(part)
    elif isinstance(optimizer.optimizer, torch.optim.Adam):
        yield optimizer.optimizer


def with_initial_state(state_dict: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def describe(distributed: Any) -> Any:
        for adam in _torch_adams(distributed):
            if not adam.state:
                distributed.init_state_fn(adam, distributed.config)
                for parameter, state in adam.state.items():
                    on_device = adam.param_groups[0]["fused"]
                    state["step"] = torch.zeros((), device=parameter.device if on_device else "cpu")
        return state_dict(distributed)

    return describe


def _adopt_saved_state(adam: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    for group, saved_group in zip(adam.param_groups, saved["param_groups"], strict=True):
        saved_group.update({choice: group[choice] for choice in _KERNEL_CHOICES})
        for index in saved_group["params"]:
            if state := saved["state"].get(index):
                # The fused Adams of TE and Apex count steps per group, torch's per parameter.
                step = state.get("step", saved_group.get("step", 0))
                state["step"] = torch.tensor(float(step))


def batched_l2_norm(original: Callable[..., Any]) -> Callable[..., Any]:
    def l2_norm(_chunk: int, _flag: Any, lists: list[list[torch.Tensor]], *_: Any) -> Any:
        norms = torch._foreach_norm([tensor for tensors in lists for tensor in tensors])
        return torch.linalg.vector_norm(torch.stack(norms).float()).reshape(1), None

    return l2_norm if original is local_multi_tensor_l2_norm else original


def in_place_scale(original: Callable[..., Any]) -> Callable[..., Any]:
    def scale(chunk: int, flag: Any, lists: list[list[torch.Tensor]], factor: float) -> None:
        sources, destinations = lists
        if sources and sources is destinations:
            torch._foreach_mul_(sources, factor)
        else:
            original(chunk, flag, lists, factor)

    return scale if original is local_multi_tensor_scale else original
