"""Puts other kernels where Megatron looks for Apex's and Transformer Engine's."""

import functools
from collections.abc import Callable
from typing import Any

from megatron_ext.compat.patch import Patch


def wgrad_extension(kernels: Any) -> Patch:
    return Patch(
        "wgrad-without-apex",
        "Linears add their gradients to main_grad only through an extension of Apex's.",
        "megatron.core.tensor_parallel.layers:fused_weight_gradient_mlp_cuda",
        lambda _absent: kernels,
        adds=True,
    )


def permuting_through(**functions: Callable[..., Any]) -> list[Patch]:
    """`permute` and `unpermute` are called with upstream's function, and then its arguments."""
    return [
        Patch(
            "permutation-without-te",
            "Without Transformer Engine, experts' outputs are summed by atomic adds in bf16.",
            f"megatron.core.transformer.moe.token_dispatcher:{name}",
            functools.partial(functools.partial, function),
        )
        for name, function in functions.items()
    ]
