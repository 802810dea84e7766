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
TOLERANCE = 0.03


class Upgrade:
    """A faster kernel, for some of the modules on this rank."""

    name: ClassVar[str]
    fallback: ClassVar[str] = "use the plain kernels, which are slower"
    """What the ranks do if its proof fails."""
    if_unused: ClassVar[str | None] = None
    """What to say if it suits no module on any rank. It is for one that the user asks for."""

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
        self,
        fast: Callable[..., Tensor],
        plain: Callable[..., Tensor],
        *inputs: Tensor,
        tolerance: float = TOLERANCE,
    ) -> None:
        """Their outputs, and the gradients of all inputs. The plain one runs in fp32."""
        ours = [tensor.detach().requires_grad_() for tensor in inputs]
        theirs = [tensor.detach().float().requires_grad_() for tensor in inputs]
        output, expected = fast(*ours), plain(*theirs)
        require_close(output, expected, tolerance)
        grad = self.draw(*output.shape)
        # The allocator hands these out again, so that nothing unwritten is zero by luck.
        poison = [torch.full_like(each, torch.nan) for each in inputs for _ in range(8)]
        del poison
        gradients = torch.autograd.grad(output, ours, grad)
        expected_gradients = torch.autograd.grad(expected, theirs, grad.float())
        for pair in zip(gradients, expected_gradients, strict=True):
            require_close(*pair, tolerance)


def require_close(actual: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> None:
    expected = expected.detach().float()
    error = float((actual.detach().float() - expected).norm() / expected.norm().clamp(min=1e-30))
    if not error < tolerance:  # A NaN fails too.
        raise ArithmeticError(f"it is off by {error:.0%}")


class Installer(Callback):
    def __init__(self, kinds: Sequence[Callable[..., Upgrade]], stack: ExitStack) -> None:
        self.kinds = kinds
        self.stack = stack

    def on_data_init_start(self, context: CallbackContext) -> None:
        modules = [module for chunk in context.model for module in chunk.modules()]
        device = next(context.model[0].parameters()).device
        # Each shape of linear and each kind of layer is a graph, and torch stops at eight.
        self.stack.enter_context(torch._dynamo.config.patch(recompile_limit=64))
        # One at a time, since later ones build on those that have passed.
        for kind in self.kinds:
            upgrade = kind(modules, device)
            by_rank: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(by_rank, (_failure(upgrade), len(upgrade.modules)))
            failures, counts = zip(*by_rank, strict=True)
            if failure := next(filter(None, failures), None):
                print_once(
                    f"{upgrade.name} failed its check on rank {failures.index(failure)}, so all "
                    f"ranks {upgrade.fallback}: {failure}"
                )
            elif upgrade.modules:
                upgrade.install(self.stack)
            elif upgrade.if_unused and not any(counts):
                print_once(upgrade.if_unused)


def _failure(upgrade: Upgrade) -> str | None:
    try:
        if upgrade.modules:
            upgrade.prove()
    except Exception as error:  # Whatever this torch, driver or GPU objects to.
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line[:200]}"
    return None
