"""Optimizer state that is stored by position, and so fits only parameters in the same order.

The distributed optimizer saves flat buckets without names, unless it is told otherwise. Loaded into
another order, they give each weight another's fp32 copy, and the first update ruins the model.
"""

import hashlib
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import torch.distributed as dist
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.utils import unwrap_model
from megatron.training.config import PretrainConfigContainer

from megatron_ext.arguments.options import flag_of
from megatron_ext.checkpoints.checkpoint import Checkpoint
from megatron_ext.checkpoints.folders import read_manifest
from megatron_ext.errors import SharedUsageError
from megatron_ext.kernels.backend import Kernels

# Switches that regroup the parameters of Transformer Engine's layers.
_OF_EXPERTS = ("moe_single_grouped_weight", "moe_single_grouped_bias")
_OF_LATENT_ATTENTION = ("mla_down_proj_fusion",)


def has_fused_norms(args: Namespace, kernels: Mapping[str, Any]) -> bool:
    """Whether the layers are Transformer Engine's own, with each norm inside a linear."""
    has_our_norms = kernels.get("lightop_norm") or kernels.get("separate_norms")
    is_replaced = has_our_norms or kernels.get("linears", "megatron") != "megatron"
    return _is_on_te(args) and not is_replaced


def _is_on_te(args: Namespace) -> bool:
    return getattr(args, "transformer_impl", "transformer_engine") not in ("torch", "local")


def kernels_of(config: PretrainConfigContainer) -> dict[str, Any]:
    return asdict(getattr(config.model, "kernels", Kernels()))


def _layers(args: Namespace, kernels: Mapping[str, Any]) -> str:
    """In words. Two runs with the same words have their parameters in the same order."""
    is_fused = has_fused_norms(args, kernels)
    parts = ["Transformer Engine's fused norms" if is_fused else "separate norms"]
    switches: list[str] = []
    if getattr(args, "num_experts", None):
        if _is_on_te(args) and getattr(args, "moe_grouped_gemm", False):
            parts.append("grouped experts")
            switches += _OF_EXPERTS
        else:
            parts.append("separate experts" + (" (--no-moe-grouped-gemm)" if is_fused else ""))
    if is_fused and getattr(args, "multi_latent_attention", None):
        switches += _OF_LATENT_ATTENTION
    parts += [flag_of(dest) for dest in switches if getattr(args, dest, None)]
    return " and ".join(parts)


def _way_out(checkpoint: Checkpoint, like_then: str) -> str:
    flags = "--dist-ckpt-optim-fully-reshardable"
    if not checkpoint.shapes:
        flags += " --ckpt-format torch_dist --auto-detect-ckpt-format"
    return (
        "Pass --no-load-optim to start the optimizer afresh. To keep its state, first resume "
        f"{like_then} and save once with {flags}."
    )


def other_order(
    args: Namespace, config: PretrainConfigContainer, checkpoint: Checkpoint
) -> Iterator[str]:
    """What the flags show of it, before the model is built."""
    # Adapters are added to any layers in the same order.
    if checkpoint.args is None or checkpoint.base or not checkpoint.has_state_by_position:
        return
    theirs = _layers(checkpoint.args, checkpoint.kernels)
    ours = _layers(args, kernels_of(config))
    if theirs != ours:
        impl = getattr(checkpoint.args, "transformer_impl", "transformer_engine")
        yield (
            f"{checkpoint.folder} has its optimizer's state in the order of layers with {theirs}. "
            f"This run's have {ours}. "
            + _way_out(checkpoint, f"with the kernels that saved it (--transformer-impl {impl})")
        )


def fingerprint(chunks: list[Any], optimizer: Any) -> str | None:
    """A hash of the order in the distributed optimizer's buckets. Every rank must call this."""
    parts = getattr(optimizer, "chained_optimizers", [optimizer])
    if not any(isinstance(part, DistributedOptimizer) for part in parts):
        return None
    names = {
        parameter: name
        for model in unwrap_model(chunks)
        for name, parameter in model.named_parameters()
    }
    own = []
    for part in parts:
        for number, buffer in enumerate(getattr(part, "buffers", None) or []):
            order = [(names[each], *each.shape) for each in buffer.param_index_map]
            own.append(_digest((part.data_parallel_group_idx, number, order)))
    everybodys: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everybodys, own)
    # As a set, it is the same for any number of data-parallel replicas.
    return _digest(sorted({digest for digests in everybodys for digest in digests}))


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def require_same_order(checkpoint: Checkpoint, chunks: list[Any], optimizer: Any) -> None:
    """The last guard, for whatever else moves parameters: a `--spec`, or another release of TE."""
    manifest = read_manifest(checkpoint.folder)
    if not (manifest and manifest.parameter_order and checkpoint.has_state_by_position):
        return
    if fingerprint(chunks, optimizer) != manifest.parameter_order:
        raise SharedUsageError(
            f"{checkpoint.folder} has its optimizer's state for parameters in another order than "
            f"this run's. {_way_out(checkpoint, 'with the flags and libraries that saved it')}"
        )
