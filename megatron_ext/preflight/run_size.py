"""How much a run trains on: in one step, and in all."""

from argparse import Namespace
from dataclasses import dataclass

from megatron.core.num_microbatches_calculator import StepBatchsizeNumMicroBatchesCalculator

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.lengths import sample_length
from megatron_ext.toolkit.ramps import rest_of_ramp


@dataclass(frozen=True)
class RunSize:
    """If the batch grows, the figures for one step are those of its last size."""

    data_parallel_size: int
    accumulation_steps: int
    micro_batch_size: int
    global_batch_size: int
    first_global_batch_size: int
    tokens_per_step: int
    steps: int | None
    """`None` if the run does not train, or its length is in a file that was not opened."""
    total_tokens: int | None


def run_size(command: Command) -> RunSize:
    """Of a command that has passed validation."""
    args = command.args
    schedule = _batch_schedule(args)
    batch = schedule[-1][1]
    steps, samples = _length(args, schedule)
    is_known = not args.skip_train and (command.opens_files or not args.train_epochs)
    return RunSize(
        data_parallel_size=args.data_parallel_size,
        accumulation_steps=batch // (args.micro_batch_size * args.batch_parallel_size),
        micro_batch_size=args.micro_batch_size,
        global_batch_size=batch,
        first_global_batch_size=schedule[0][1],
        tokens_per_step=batch * sample_length(args),
        steps=steps if is_known else None,
        total_tokens=samples * sample_length(args) if is_known else None,
    )


def _batch_schedule(args: Namespace) -> list[tuple[int, int]]:
    """Each batch size, after the number of samples from which it holds."""
    if args.step_batch_size_schedule is None:
        unit = args.micro_batch_size * args.batch_parallel_size
        return [(0, max(unit, args.global_batch_size // unit * unit))]  # It may be decreased.
    return StepBatchsizeNumMicroBatchesCalculator(
        micro_batch_size=args.micro_batch_size,
        data_parallel_size=args.batch_parallel_size,
        decrease_batch_size_if_needed=False,
        rank=-1,
        schedule=args.step_batch_size_schedule,
        seq_length=sample_length(args),
    ).schedule


def _length(args: Namespace, schedule: list[tuple[int, int]]) -> tuple[int, int]:
    """The steps and the samples, as upstream's loop will count them."""
    if args.step_batch_size_schedule is None:
        steps = args.train_iters or (args.train_samples or 0) // args.global_batch_size
        return steps, steps * schedule[0][1]
    if not args.train_iters:
        unit = args.micro_batch_size * args.batch_parallel_size
        rest = rest_of_ramp(schedule, 0, args.train_samples or 0, unit)
        return rest.steps, rest.end
    steps = samples = 0
    ends = [start for start, _ in schedule[1:]]
    for (_, batch), end in zip(schedule, [*ends, None], strict=True):
        count = args.train_iters - steps
        if end is not None:
            count = min(count, _steps_for(end - samples, batch))
        steps += count
        samples += count * batch
    return steps, samples


def _steps_for(samples: int, batch: int) -> int:
    return max(0, -(-samples // batch))
