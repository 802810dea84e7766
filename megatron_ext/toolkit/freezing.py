"""Training only some of a model's weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def freeze_all_but(model: Any, is_trained: Callable[[str], bool]) -> None:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(is_trained(name))
    for module in model.modules():
        if hasattr(module, "frozen_expert_bias"):
            module.frozen_expert_bias = True
    config = model.config
    # A recomputed layer or a pipeline stage has a backward pass only if its input asks for one.
    asks = config.recompute_granularity or config.pipeline_model_parallel_size > 1
    if asks and getattr(model, "embedding", None) is not None:
        model.embedding.register_forward_hook(_asking_for_gradient)


def _asking_for_gradient(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.requires_grad_() if torch.is_grad_enabled() else output
