"""The weight of the router's losses, where only some of a sample's tokens are answers.

Megatron multiplies a balancing loss or a z-loss by a micro-batch's tokens, and later divides all
gradients by the step's answer tokens. Long prompts would so make these losses many times heavier.
"""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor

from megatron_ext.training.batches import Batch


def answers_share(inputs: Batch) -> Tensor:
    """Of the micro-batch's tokens that the routers count."""
    answers = inputs["loss_mask"]
    padding = inputs.get("padding_mask")
    is_token = torch.ones_like(answers) if padding is None else ~padding
    counts = torch.stack([answers.sum(), is_token.sum()]).float()
    if (group := parallel_state.get_context_parallel_group()).size() > 1:
        dist.all_reduce(counts, group=group)
    return counts[:1] / counts[1:].clamp(min=1)


def weigh_router_losses(output: Tensor, share: Tensor, config: Any) -> None:
    """Set when this micro-batch's backward pass begins, since a pipeline has several in flight."""

    def set_scale(_: Tensor) -> None:
        scale = config.grad_scale_func(share) if config.grad_scale_func else share
        MoEAuxLossAutoScaler.set_loss_scale(scale.clone())

    output.register_hook(set_scale)
