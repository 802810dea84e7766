"""The callbacks that keep a run safe and on record, in the order in which they depend."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from megatron.training.callbacks import Callback

from megatron_ext.arguments.run_options import RetentionOptions
from megatron_ext.checkpoints.saving import Saver
from megatron_ext.compat.patches import saving_through
from megatron_ext.features.heartbeat import Heartbeat
from megatron_ext.features.skipping import Patience, SkippedSteps
from megatron_ext.files import metrics as metrics_file
from megatron_ext.job.start import Job
from megatron_ext.training.failures import explaining_lost_ranks
from megatron_ext.training.metrics import Metrics, known_peak
from megatron_ext.training.validation import Scores


@contextmanager
def safeguarded(job: Job, args: Namespace, others: list[Callback]) -> Iterator[list[Callback]]:
    """Yields `others` and ours, for one call of `pretrain()`."""
    config, loaded, retention = job.config, job.files.checkpoint, RetentionOptions.from_args(args)
    is_judged = args.patience or args.keep_best_checkpoints
    scores = Scores(retention.validation_metric if is_judged else None)
    callbacks = [*others, scores, SkippedSteps(config)]
    if args.patience:
        callbacks.append(Patience(config, args.patience, retention, scores))
    if (path := _metrics_path(args)) and args.rank == args.world_size - 1:
        peak = args.peak_tflops or known_peak(config, args.device)
        callbacks.append(Metrics(path, args.seq_length, peak))

    resumed = loaded.resumed_step if loaded else None
    saver = Saver(config, retention, scores, list(callbacks), resumed)
    with ExitStack() as stack:
        stack.enter_context(saving_through(saver.save).applied())
        stack.enter_context(explaining_lost_ranks(saver.way_on))
        if args.heartbeat_timeout:
            heartbeat = Heartbeat(args.heartbeat_timeout, args.rank, saver.way_on)
            callbacks.append(stack.enter_context(heartbeat))
        yield [*callbacks, saver]


def _metrics_path(args: Namespace) -> Path | None:
    if args.metrics_file:
        return Path(args.metrics_file)
    folders = (each for each in (args.save, args.tensorboard_dir) if each and "://" not in each)
    return next((Path(folder, metrics_file.NAME) for folder in folders), None)
