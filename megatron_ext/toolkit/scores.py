"""Scores that a feature adds to a validation."""

import torch.distributed as dist
from megatron.training.callbacks import CallbackContext
from megatron.training.global_vars import get_tensorboard_writer


def add_to_validation(context: CallbackContext, title: str, scores: dict[str, float]) -> None:
    """In `on_eval_end`. They are then recorded, and can be the --validation-metric."""
    context.total_loss_dict.update(scores)
    if dist.get_rank() != dist.get_world_size() - 1:
        return
    listed = " | ".join(f"{name}: {value:.4f}" for name, value in scores.items())
    print(f" {title} | {listed} |", flush=True)
    if writer := get_tensorboard_writer():
        for name, value in scores.items():
            writer.add_scalar(f"{name} validation", value, context.train_state.iteration)
