"""`--train-epochs`: a run's length, from the size of its data."""

from collections.abc import Iterator

from megatron.core.datasets.blended_megatron_dataset_config import (
    convert_split_vector_to_split_matrix,
    parse_and_normalize_split,
)
from megatron.training.utils import get_blend_and_blend_per_split

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.lengths import set_length
from megatron_ext.data import blends
from megatron_ext.data.corpus import Corpus
from megatron_ext.errors import UsageError
from megatron_ext.features.sft.samples import sft_samples
from megatron_ext.rules.upstream import blaming_the_flags

_UNKNOWN_LENGTH = 10**9


def length_from_epochs(command: Command, own_datasets: bool) -> Iterator[str]:
    args = command.args
    if args.train_full_dataset and not own_datasets:  # Upstream's needs a loader that it lacks.
        args.train_full_dataset, args.train_epochs = False, args.train_epochs or 1
    if not args.train_epochs or args.train_iters or args.train_samples:
        return
    samples = _UNKNOWN_LENGTH
    if own_datasets or args.mock_data:
        yield "--train-epochs needs data whose size is known. Give --train-iters."
    elif not command.opens_files:
        command.notices.append("--skip-files: the run's length is not known.")
    elif args.seq_length or args.encoder_seq_length:
        try:
            samples = max(1, int(args.train_epochs * _samples_in_one_pass(command)))
            command.notices.append(f"{args.train_epochs:g} epochs are {samples:,} samples.")
        except UsageError as error:
            yield from error.problems
    set_length(command, samples)


def _samples_in_one_pass(command: Command) -> float:
    args = command.args
    if args.sft:
        return len(sft_samples(command)[0])
    with blaming_the_flags(command):
        whole, per_split = get_blend_and_blend_per_split(args)
    if not (blend := whole or (per_split and per_split[0])):
        return 0
    span = (0.0, 1.0)
    if whole:
        shares = parse_and_normalize_split(args.split or "969,30,1")
        span = convert_split_vector_to_split_matrix(shares)[0] or (0, 0)
    ranges = (Corpus(prefix).token_range(span) for prefix in blends.tidy(blend, [])[0])
    return sum(end - start for start, end in ranges) / (args.seq_length or args.encoder_seq_length)
