"""Patches that a feature applies itself, once it knows that the run needs them."""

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


def no_transition_when(is_last_step: Callable[[], bool]) -> Patch:
    def replace(is_transition: Callable[..., bool]) -> Callable[..., bool]:
        return lambda *sizes: not is_last_step() and is_transition(*sizes)

    return Patch(
        "short-last-step",
        "A batch size schedule runs past --train-samples, and its batches may never shrink.",
        "megatron.training.training:is_batch_size_transition",
        replace,
    )


def writing_through(save: Callable[..., Any]) -> Patch:
    """`save` has the arguments of the function that it replaces."""
    return Patch(
        "background-write",
        "Megatron writes in the background only through nvidia-resiliency-ext, from a GPU.",
        "torch.distributed.checkpoint:save",
        lambda _original: save,
    )


def same_local_shards() -> Patch:
    return Patch(
        "fsdp2-local-shards",
        "The optimizer's state is matched to shards by identity, and torch gives out new views.",
        "megatron.core.dist_checkpointing.optimizer:to_local_if_dtensor",
        lambda _original: lambda tensor: getattr(tensor, "_local_tensor", tensor),
    )


def with_group_overrides(more: dict[Any, Any]) -> Patch:
    """`more` maps a `ParamKey` to the settings of the weights that it matches."""
    return Patch(
        "own-parameter-group",
        "The optimizer takes settings for groups of weights, but pretrain() passes it none.",
        "megatron.training.training:get_standard_config_overrides",
        lambda standard: lambda config: standard(config) | more,
    )


def delta_net_without_fla() -> Patch:
    return Patch(
        "delta-net-without-fla",
        "A gated delta net asks for flash-linear-attention even if its kernel is the torch one.",
        "megatron.core.ssm.gated_delta_net.common:HAVE_FLA",
        lambda _absent: True,
    )
