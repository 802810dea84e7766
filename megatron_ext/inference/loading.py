"""From a checkpoint to a model, through Megatron's own start-up and loader."""

import functools
import io
import os
import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from typing import Any

from megatron.core.enums import ModelType
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.training.initialize import initialize_megatron
from megatron.training.training import setup_model_and_optimizer

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import Use
from megatron_ext.arguments.parser import add_feature_options
from megatron_ext.arguments.parsing import read_command
from megatron_ext.checkpoints.finding import require_step
from megatron_ext.checkpoints.score_head import has_score_head
from megatron_ext.checkpoints.stored_args import read_stored_args
from megatron_ext.compat.quiet import quiet_megatron
from megatron_ext.errors import UsageError
from megatron_ext.inference.frozen_model import WEIGHTS_ONLY
from megatron_ext.inference.model import LanguageModel
from megatron_ext.job.model_config import embedding_ranks
from megatron_ext.job.start import Job, started
from megatron_ext.rules.upstream import as_usage_error, set_up_errors_as_usage


@contextmanager
def open_checkpoint(
    folder: str | os.PathLike[str], *flags: str, prefers_cache: bool = False, scores: bool = False
) -> Iterator[LanguageModel]:
    """The model in `folder`, in the layout and precision of `flags`. It lives for the block.

    This starts a job of its own. Inside a running one, use `inference.frozen_model`. Our own
    kernels decode fastest, so `prefers_cache` takes them unless the model has a --spec. A reward
    model is refused unless the caller wants `scores`.
    """
    with open_job(folder, *flags, prefers_cache=prefers_cache, scores=scores) as job:
        with quietly(job.command):
            model = LanguageModel.in_job(job, _load(job))
            model.gpt.eval().requires_grad_(False)
            for feature in job.command.active:
                feature.for_inference(model)
        stored = job.inputs.checkpoint and job.inputs.checkpoint.args
        model.chat_template = getattr(stored, "chat_template", None)
        model.turn_ends += getattr(stored, "turn_end_tokens", [])
        yield model


@contextmanager
def open_job(
    folder: str | os.PathLike[str], *flags: str, prefers_cache: bool = False, scores: bool = False
) -> Iterator[Job]:
    """Megatron, started for the model in `folder`, which has been neither built nor loaded."""
    path = os.fspath(folder)
    command = read_command(
        [*WEIGHTS_ONLY.split(), f"--load={path}", *flags], _with_inference_options
    )
    command.reads_data = False
    require_step(path, command.args.ckpt_step, [], "--load")
    if prefers_cache:
        with as_usage_error(command), quiet_megatron():
            restored, _ = read_stored_args(command.args, "load")
        if not restored.spec:
            command.override("transformer_impl", "torch")
    results = sys.stdout
    with quietly(command), started(command) as job:
        if has_score_head(command.args) and not scores:
            raise UsageError(f"{path} holds a reward model, which predicts no tokens.")
        with set_up_errors_as_usage(command, lambda: False):
            initialize_megatron(
                training=True,
                store=job.rendezvous.store,
                get_embedding_ranks=functools.partial(embedding_ranks, job.config),
            )
        with redirect_stdout(results):
            yield job


def quietly(command: Command) -> AbstractContextManager[object]:
    """Standard output is for results alone."""
    return redirect_stdout(sys.stderr if command.args.verbose else io.StringIO())


def _with_inference_options(parser: ArgumentParser) -> ArgumentParser:
    add_feature_options(parser, Use.INFERENCE)
    return parser


def _load(job: Job) -> list[Any]:
    with set_up_errors_as_usage(job.command, lambda: False):
        chunks, _, _ = setup_model_and_optimizer(
            ModelType.encoder_or_decoder,
            checkpointing_context={},
            cfg_container=job.config,
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        )
    return chunks
