"""What a faster kernel must say of itself, and how the ranks agree to use it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from megatron.training.callbacks import Callback, CallbackContext
from torch import Tensor, nn

from megatron_ext.training.report import print_once

# Rounding to bf16 gives about 0.005. A wrong mask, offset or scale gives 0.1 or more.
_TOLERANCE = 0.03


class Upgrade:
    """A faster kernel, for some of the modules on this rank."""

    name: ClassVar[str]

    def __init__(self, modules: Sequence[nn.Module], device: torch.device) -> None:
        self.modules: list[Any] = [module for module in modules if self.suits(module)]
        self.device = device
        # Its own, so that a run draws the same numbers whatever is proved.
        self._random = torch.Generator().manual_seed(0)

    def suits(self, module: Any) -> bool:
        raise NotImplementedError

    def prove(self) -> None:
        """Run a small case forward and backward, and raise unless it gives the plain result."""
        raise NotImplementedError

    def install(self, stack: ExitStack) -> None:
        raise NotImplementedError

    def draw(self, *shape: int) -> Tensor:
        """Random numbers in the model's precision."""
        numbers = torch.randn(shape, generator=self._random)
        return numbers.to(self.device, self.modules[0].config.params_dtype)

    def compare(
        self, fast: Callable[..., Tensor], plain: Callable[..., Tensor], *inputs: Tensor
    ) -> None:
        """Their outputs, and the gradients of all inputs. The plain one runs in fp32."""
        ours = [tensor.detach().requires_grad_() for tensor in inputs]
        theirs = [tensor.detach().float().requires_grad_() for tensor in inputs]
        output, expected = fast(*ours), plain(*theirs)
        require_close(output, expected)
        grad = self.draw(*output.shape)
        # The allocator hands these out again, so that nothing unwritten is zero by luck.
        poison = [torch.full_like(each, torch.nan) for each in inputs for _ in range(8)]
        del poison
        gradients = torch.autograd.grad(output, ours, grad)
        expected_gradients = torch.autograd.grad(expected, theirs, grad.float())
        for pair in zip(gradients, expected_gradients, strict=True):
            require_close(*pair)


def require_close(actual: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> None:
    error = float(((actual.float() - expected).norm() / expected.norm()).detach())
    if not error < tolerance:  # A NaN fails too.
        raise ArithmeticError(f"it is off by {error:.0%}")


class Installer(Callback):
    def __init__(self, kinds: Sequence[type[Upgrade]], stack: ExitStack) -> None:
        self.kinds = kinds
        self.stack = stack

    def on_data_init_start(self, context: CallbackContext) -> None:
        modules = [module for chunk in context.model for module in chunk.modules()]
        device = next(context.model[0].parameters()).device
        upgrades = [kind(modules, device) for kind in self.kinds]
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, [_failure(upgrade) for upgrade in upgrades])
        for upgrade, failures in zip(upgrades, zip(*by_rank, strict=True), strict=True):
            if failure := next(filter(None, failures), None):
                print_once(
                    f"{upgrade.name} failed its check on rank {failures.index(failure)}, so all "
                    f"ranks use the plain kernels, which are slower: {failure}"
                )
            elif upgrade.modules:
                upgrade.install(self.stack)


def _failure(upgrade: Upgrade) -> str | None:
    try:
        if upgrade.modules:
            upgrade.prove()
    except Exception as error:  # Whatever this torch, driver or GPU objects to.
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line[:200]}"
    return None
