"""One training run: the steps, data and callbacks that Megatron's `pretrain()` is called with."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.training import pretrain
from megatron.training.callbacks import Callback

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import ProfilerOptions
from megatron_ext.features.profiling import take_over_profiling
from megatron_ext.job.model_config import embedding_ranks
from megatron_ext.job.outputs import save_resolved_config
from megatron_ext.job.start import started
from megatron_ext.rules.upstream import blaming_set_up
from megatron_ext.training import pretraining as steps
from megatron_ext.training.batches import BatchReader
from megatron_ext.training.report import Pace, Summary
from megatron_ext.training.safety import safeguarded
from megatron_ext.training.tuning import tuning
from megatron_ext.training.validation_guard import ValidationGuard


def train(
    command: Command,
    defaults: Mapping[str, Any] | None,
    forward_step: Callable[..., Any] | None,
    dataset_provider: Callable[..., Any] | None,
    callbacks: list[Callback],
) -> None:
    args = command.args
    with started(command, defaults, own_datasets=dataset_provider is not None) as job:
        config, rows = job.config, job.summary
        if args.rank == 0:
            save_resolved_config(command)
        if dataset_provider is not None:
            rows["data"] = "from the caller's dataset provider"

        ours = args.transformer_impl == "torch"
        reader = BatchReader(config, torch.device(args.device), takes_document_ids=ours)
        datasets = dataset_provider or steps.datasets_for(command, reader)
        profilers = take_over_profiling(config.profiling, ProfilerOptions.from_args(args))
        guard, pace = ValidationGuard(reader.device), Pace(config)
        callbacks = [Summary(command, config, **rows), guard, pace, *profilers, *callbacks]
        with (
            tuning(command, job.files.checkpoint) as tuners,
            safeguarded(job, args, [*callbacks, *tuners]) as callbacks,
            blaming_set_up(command, lambda: pace.has_started),
        ):
            pretrain(
                config,
                guard.watching(steps.for_any_stage(datasets)),
                ModelType.encoder_or_decoder,
                forward_step or steps.gpt_forward_step(reader),
                get_embedding_ranks=functools.partial(embedding_ranks, config),
                # Upstream would save and exit at each rise, to be queued again on more GPUs.
                suppress_microbatch_rampup_handling=command.given("rampup_batch_size"),
                store=job.meeting.store,
                callbacks=callbacks,
            )
