"""One training run: the steps, data and callbacks that Megatron's `pretrain()` is called with."""

import functools
import gc
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.training import pretrain
from megatron.training.callbacks import Callback
from megatron.training.config import PretrainConfigContainer

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.run_options import RetentionOptions
from megatron_ext.checkpoints.saving import Saver
from megatron_ext.compat.patches import saving_through
from megatron_ext.errors import Restart
from megatron_ext.feature import Save, Task
from megatron_ext.files import metrics as metrics_file
from megatron_ext.files.metrics import Record
from megatron_ext.job.model_config import embedding_ranks
from megatron_ext.job.outputs import save_resolved_config
from megatron_ext.job.start import Job, started
from megatron_ext.rules.upstream import set_up_errors_as_usage
from megatron_ext.training.batches import BatchReader
from megatron_ext.training.metrics import Metrics, MetricsFile, known_peak
from megatron_ext.training.report import Pace, Summary
from megatron_ext.training.validation import Patience, Scores, ValidationGuard


@dataclass
class Run:
    """A job that trains, as its features see it."""

    job: Job
    saver: Saver
    stack: ExitStack
    """What is entered here lasts until the run ends."""
    recorders: list[Callable[[Record], None]] = field(default_factory=list)
    """On the last rank, each is given every record of the run's metrics."""

    @property
    def callbacks(self) -> list[Callback]:
        return [*(callback for _, callback in self.saver.callbacks), self.saver]

    @property
    def config(self) -> PretrainConfigContainer:
        return self.job.config

    @functools.cached_property
    def reader(self) -> BatchReader:
        command = self.job.command
        return BatchReader(
            self.config,
            torch.device(command.args.device),
            takes_document_ids=command.args.transformer_impl == "torch",
            fields=command.task.batch_fields(self),
        )


def train_with_restarts(read: Callable[[], Command], *arguments: Any) -> None:
    """Each start reads the command anew. The other arguments are `train`'s."""
    while True:
        with suppress(Restart):
            return train(read(), *arguments)
        gc.collect()  # The device may have no room for a second model.


def train(
    command: Command,
    defaults: Mapping[str, Any] | None = None,
    forward_step: Callable[..., Any] | None = None,
    dataset_provider: Callable[..., Any] | None = None,
    callbacks: Iterable[Callback] = (),
) -> None:
    """A caller's forward step or datasets take the place of the task's."""
    command.has_callers_step = forward_step is not None
    command.reads_data = dataset_provider is None
    with started(command, defaults) as job, ExitStack() as stack:
        if dataset_provider is not None:
            job.summary["data"] = "from the caller's dataset provider"
        config = job.config
        guard = ValidationGuard(torch.device(command.args.device))
        pace = Pace(config)
        run = equip(job, stack, [guard, pace], callbacks)
        stack.enter_context(set_up_errors_as_usage(command, lambda: pace.has_started))
        pretrain(
            config,
            guard.watching(_provider(run, dataset_provider), command.active),
            ModelType.encoder_or_decoder,
            forward_step or command.task.forward_step(run),
            get_embedding_ranks=functools.partial(embedding_ranks, config),
            # Upstream would save and exit at each rise, to be queued again on more GPUs.
            suppress_microbatch_rampup_handling=command.given("rampup_batch_size"),
            store=job.rendezvous.store,
            callbacks=run.callbacks,
        )
    for feature in dict.fromkeys([command.task, *command.active]):
        feature.finish()


def equip(job: Job, stack: ExitStack, first: list[Callback], callers: Iterable[Callback]) -> Run:
    """Give a job its callbacks, and its way of saving, until `stack` closes."""
    command = job.command
    args = command.args
    if args.rank == 0:
        save_resolved_config(command)
    retention = RetentionOptions.from_args(args)
    is_judged = args.patience or args.keep_best_checkpoints
    scores = Scores(retention.validation_metric if is_judged else None)
    loaded = job.inputs.checkpoint
    saver = Saver(job.config, retention, scores.at, loaded.resumed_step if loaded else None)
    run = Run(job, saver, stack)
    # In the order in which they depend: metrics are added, then shared, judged and recorded.
    saver.callbacks = [
        *_by_class(Summary(command, job.config, **job.summary), *first),
        *command.task.callbacks(run).items(),
        *_by_class(*callers),
        *_of_add_ons(run),
        *_by_class(scores, *_keeping_record(run, scores)),
    ]
    stack.enter_context(saving_through(functools.partial(_save, run)).applied())
    return run


def _by_class(*callbacks: Callback) -> list[tuple[str, Callback]]:
    return [(type(callback).__name__, callback) for callback in callbacks]


def _of_add_ons(run: Run) -> Iterator[tuple[str, Callback]]:
    for feature in run.job.command.active:
        if not isinstance(feature, Task):
            yield from feature.callbacks(run).items()


def _keeping_record(run: Run, scores: Scores) -> Iterator[Callback]:
    args = run.job.command.args
    if args.patience:
        yield Patience(run.config, args.patience, run.saver.options, scores)
    folders = [each for each in (args.save, args.tensorboard_dir) if each and "://" not in each]
    if args.metrics_file or folders:
        run.recorders.append(
            MetricsFile(Path(args.metrics_file or Path(folders[0], metrics_file.NAME)))
        )
    if run.recorders and args.rank == args.world_size - 1:
        peak = args.peak_tflops or known_peak(run.config, args.device)
        yield Metrics(run.recorders, args.seq_length, peak)


def _save(run: Run, save: Save, /, *arguments: Any, **options: Any) -> None:
    """In place of Megatron's `save_checkpoint`. Whatever the features do, it is done atomically."""
    for feature in run.job.command.active:
        save = feature.around_save(save)
    run.saver.save(save, *arguments, **options)


def _provider(run: Run, callers: Callable[..., Any] | None) -> Callable[..., Any]:
    """The datasets, in the form that Megatron asks for them."""

    def provide(sample_counts: Any, vp_stage: int | None = None) -> Any:
        if callers is None:
            return run.job.command.task.datasets(run, sample_counts, vp_stage)
        return callers(sample_counts)  # It knows nothing of virtual stages, and serves each alike.

    if callers and "vp_stage" in inspect.signature(callers).parameters:
        return callers
    is_distributed = callers is None or getattr(callers, "is_distributed", False)
    vars(provide)["is_distributed"] = is_distributed  # Whether Megatron calls it on every rank.
    return provide
