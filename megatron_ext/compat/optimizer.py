"""Adam's state between torch's and the fused ones, and faster fallbacks without TE or Apex."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.optimizer import USING_PYTORCH_OPTIMIZER, Adam
from megatron.core.utils import local_multi_tensor_l2_norm, local_multi_tensor_scale

# How this process runs Adam. A checkpoint written by another one has no say in that.
_KERNEL_CHOICES = ("fused", "foreach", "capturable")

_HOOKED: weakref.WeakSet[Any] = weakref.WeakSet()


def make_adam_resumable(optimizer: Any) -> None:
    """Through torch's own hooks on a state dict. It must come before the first load or save.

    A resumed distributed optimizer gives all parameters one step counter, which torch's Adam then
    advances once for each of them. It also asks for state before there is any, and torch's Adam
    and the fused ones count their steps in different places.
    """
    if optimizer is None or optimizer in _HOOKED:
        return
    _HOOKED.add(optimizer)
    adams = _torch_adams(optimizer)
    for adam in adams:
        adam.register_state_dict_post_hook(functools.partial(_lend_step_count, adams))
        adam.register_load_state_dict_pre_hook(_adopt_saved_state)
        adam.register_state_dict_pre_hook(fill_in_state)
    for adam in _fused_adams(optimizer):
        adam.register_load_state_dict_pre_hook(_adopt_state_into_fused)
        if not optimizer.config.use_precision_aware_optimizer:  # That scales its own moments.
            adam.register_state_dict_pre_hook(_fill_in_fused_state)


def with_fused_adam(build_optimizer: Callable[..., Any]) -> Callable[..., Any]:
    def build(*args: Any, **kwargs: Any) -> Any:
        optimizer = build_optimizer(*args, **kwargs)
        for adam in _torch_adams(optimizer):
            for group in adam.param_groups:
                group["fused"] = True
        return optimizer

    return build


def _inner_optimizers(optimizer: Any) -> Iterator[Any]:
    if hasattr(optimizer, "chained_optimizers"):
        for part in optimizer.chained_optimizers:
            yield from _inner_optimizers(part)
    else:
        yield optimizer.optimizer


def _torch_adams(optimizer: Any) -> list[torch.optim.Optimizer]:
    return [each for each in _inner_optimizers(optimizer) if isinstance(each, torch.optim.Adam)]


def _fused_adams(optimizer: Any) -> list[torch.optim.Optimizer]:
    """Transformer Engine's or Apex's, which Megatron takes wherever one is installed."""
    if USING_PYTORCH_OPTIMIZER:
        return []
    return [each for each in _inner_optimizers(optimizer) if isinstance(each, Adam)]


def fill_in_state(adam: torch.optim.Optimizer) -> None:
    """Megatron asks for it before a load, and in fp16 a save can come before the first update."""
    for group in adam.param_groups:
        for parameter in group["params"]:
            device = parameter.device if group["fused"] else "cpu"
            adam.state[parameter].setdefault("step", torch.zeros((), device=device))
            _fill_in_moments(adam.state[parameter], parameter)


def _fill_in_fused_state(adam: torch.optim.Optimizer) -> None:
    for group in adam.param_groups:
        group.setdefault("step", 0)
        for parameter in group["params"]:
            _fill_in_moments(adam.state[parameter], parameter)


def _fill_in_moments(state: dict[str, Any], parameter: torch.Tensor) -> None:
    for moment in ("exp_avg", "exp_avg_sq"):
        if moment not in state:
            state[moment] = torch.zeros_like(parameter)


def _lend_step_count(adams: list[Any], adam: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Megatron reads it off any parameter, and a stage without experts has none for theirs."""
    if not saved["state"]:
        steps = (state["step"] for other in adams for state in other.state.values())
        saved["state"][-1] = {"step": next(steps, torch.zeros(()))}


def with_resumable_sgd(build_optimizer: Callable[..., Any]) -> Callable[..., Any]:
    def fill_in(sgd: Any, *_: Any) -> None:
        for group in (group for group in sgd.param_groups if group["momentum"]):
            for parameter in group["params"]:
                sgd.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))

    def build(config: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer = build_optimizer(config, *args, **kwargs)
        for part in getattr(optimizer, "chained_optimizers", []):
            if config.optimizer == "sgd" and part.init_state_fn is None:
                part.init_state_fn = fill_in
        return optimizer

    return build


def _adopt_saved_state(adam: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    for group, saved_group in zip(adam.param_groups, saved["param_groups"], strict=True):
        _keep_kind_of_rate(group, saved_group)
        saved_group.update({choice: group[choice] for choice in _KERNEL_CHOICES})
        for index in saved_group["params"]:
            if state := saved["state"].get(index):
                # The fused Adams of TE and Apex count steps per group, torch's per parameter.
                step = state.get("step", saved_group.get("step", 0))
                state["step"] = torch.tensor(float(step))


def _adopt_state_into_fused(adam: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """It edits `saved` in place, since TE's Adam reads its argument again after the hooks."""
    steps = [state.pop("step") for state in saved["state"].values() if "step" in state]
    for group, saved_group in zip(adam.param_groups, saved["param_groups"], strict=True):
        _keep_kind_of_rate(group, saved_group)
        saved_group.setdefault("bias_correction", group["bias_correction"])
        saved_group["step"] = int(steps[0] if steps else saved_group.get("step", 0))


def _keep_kind_of_rate(group: dict[str, Any], saved_group: dict[str, Any]) -> None:
    """In a CUDA graph the rate is a tensor on this rank's GPU, and otherwise a number."""
    if "lr" in saved_group:
        rate = float(saved_group["lr"])
        saved_group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate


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
