"""The sizes that follow from a command's layout: its replicas, its batch and its length."""

from argparse import Namespace
from typing import Any


def data_parallel_size(layout: Any, world_size: int | None = None) -> int:
    """`layout` is a command's arguments, or a `TransformerConfig` with `world_size` beside it."""
    model = layout.tensor_model_parallel_size * layout.pipeline_model_parallel_size
    replica = model * layout.context_parallel_size
    return max(1, (world_size or layout.world_size) // replica)


def sample_length(args: Namespace) -> int:
    """It has two spellings until upstream's validation. 0 if neither is given."""
    return args.seq_length or args.encoder_seq_length or 0


def batch_unit(args: Namespace) -> int:
    """The samples in one micro-batch on each data-parallel rank."""
    return (args.micro_batch_size or 1) * data_parallel_size(args)


def global_batch(args: Namespace) -> int:
    return args.global_batch_size or batch_unit(args)


def set_length(args: Namespace, samples: int) -> None:
    """Megatron wants it in the unit that the schedules are in."""
    if args.lr_decay_samples or args.lr_warmup_samples or args.step_batch_size_schedule:
        args.train_samples = samples
    else:
        args.train_iters = max(1, samples // global_batch(args))
