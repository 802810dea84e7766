"""`--train-epochs`: a run's length, from the size of its data."""

from collections.abc import Iterator

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.lengths import sample_length, set_length
from megatron_ext.errors import UsageError

_UNKNOWN_LENGTH = 10**9


def length_from_epochs(command: Command) -> Iterator[str]:
    args = command.args
    if args.train_full_dataset and command.reads_data:  # Upstream's needs a loader that it lacks.
        args.train_full_dataset = False
        args.train_epochs = args.train_epochs or 1
    if not args.train_epochs or args.train_iters or args.train_samples:
        return
    samples = _UNKNOWN_LENGTH
    if args.mock_data or not command.reads_data:
        yield "--train-epochs needs data whose size is known. Give --train-iters."
    elif not command.opens_files:
        command.notices.append("--skip-files: the run's length is not known.")
    elif sample_length(args):
        try:
            samples = max(1, int(args.train_epochs * command.task.samples_per_epoch()))
            command.notices.append(f"--train-epochs {args.train_epochs:g} is {samples:,} samples.")
        except UsageError as error:
            yield from error.problems
    set_length(args, samples)
