"""Sends tokens to their experts and back by gathering alone.

Megatron scatters on the way back, and in the gradient of the way there. That is an atomic add for
each number, which is slow, rounds at each term, and sums in another order each time.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor

from megatron_ext.compat.on_demand import permuting_through
from megatron_ext.compat.patch import applied
from megatron_ext.features.gpu_kernels.upgrades import Upgrade


def _sum_by_token(rows: Tensor, sources: Tensor, tokens: int) -> Tensor:
    """`sources` has the token of each row."""
    ordered, order = sources.sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(tokens, device=rows.device))
    return F.embedding_bag(order, rows, starts, mode="sum")


class _ToExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sources: Tensor) -> Tensor:
        ctx.save_for_backward(sources)
        ctx.tokens = len(tokens)
        return tokens.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (sources,) = ctx.saved_tensors
        return _sum_by_token(grad, sources, ctx.tokens), None


class _FromExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, tokens: int) -> Tensor:
        ctx.save_for_backward(sources)
        return _sum_by_token(rows.detach(), sources, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (sources,) = ctx.saved_tensors
        return grad.index_select(0, sources), None, None


def permute(upstreams: Callable[..., Any], tokens: Tensor, *args: Any, **options: Any) -> Any:
    # Upstream finds the order. Given tokens without channels, it moves nothing.
    _, probs, sources, *rest = upstreams(tokens.detach()[:, :0], *args, **options)
    return _ToExperts.apply(tokens, sources), probs, sources, *rest


def unpermute(
    upstreams: Callable[..., Any], rows: Tensor, sources: Tensor, **options: Any
) -> Tensor:
    if not len(rows) or options.get("probs") is not None:
        return upstreams(rows, sources, **options)
    return _FromExperts.apply(rows, sources, options["restore_shape"][0])


class Permutation(Upgrade):
    name = "the experts' permutation"

    def suits(self, module: Any) -> bool:
        if not isinstance(module, MoELayer):
            return False
        config = module.config
        has_own_kernels = config.moe_permute_fusion or config.moe_ep_invariant_combine
        return not has_own_kernels and config.moe_token_dispatcher_type != "flex"

    def prove(self) -> None:
        routes = self.draw(100, 6) > 0.5  # Some tokens have no expert on a rank, and some several.
        gains = self.draw(int(routes.sum()), 1)

        def round_trip(there: Callable[..., Any], back: Callable[..., Any]) -> Any:
            def run(tokens: Tensor) -> Tensor:
                rows, _, sources, *_ = there(tokens, routes, num_out_tokens=len(gains))
                return back(rows * gains, sources, restore_shape=tokens.shape)

            return run

        ours = round_trip(
            partial(permute, moe_utils.permute), partial(unpermute, moe_utils.unpermute)
        )
        self.compare(ours, round_trip(moe_utils.permute, moe_utils.unpermute), self.draw(100, 48))

    def install(self, stack: ExitStack) -> None:
        stack.enter_context(applied(permuting_through(permute=permute, unpermute=unpermute)))
