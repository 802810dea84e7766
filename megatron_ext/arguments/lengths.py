"""A run's length, where it follows from something other than its own flags."""

from megatron_ext.arguments.command import Command


def global_batch(command: Command) -> int:
    args = command.args
    model = args.tensor_model_parallel_size * args.pipeline_model_parallel_size
    replicas = max(1, args.world_size // (model * args.context_parallel_size))
    return args.global_batch_size or (args.micro_batch_size or 1) * replicas


def set_length(command: Command, samples: int) -> None:
    """Megatron wants it in the unit that the schedules are in."""
    args = command.args
    if args.lr_decay_samples or args.lr_warmup_samples or args.step_batch_size_schedule:
        args.train_samples = samples
    else:
        args.train_iters = max(1, samples // global_batch(command))
