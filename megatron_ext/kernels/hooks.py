"""Fast paths read a module's weights and skip the module. This says when they must not."""

from collections.abc import Iterable

from torch import nn


def has_hooks(modules: Iterable[nn.Module]) -> bool:
    """Whether something relies on their being called. DDP's hooks only wait for the weights."""
    return any(
        "DistributedDataParallel" not in getattr(hook, "__qualname__", "")
        for module in modules
        for hooks in (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks)
        for hook in hooks.values()
    )
