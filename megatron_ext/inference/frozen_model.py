"""A second model beside the one that a job trains, such as a reference, a teacher or a judge."""

import os
from typing import Any

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.training import checkpointing

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.parsing import read_command
from megatron_ext.checkpoints.loading import load_into
from megatron_ext.checkpoints.score_head import has_score_head
from megatron_ext.compat.globals import as_the_current_run
from megatron_ext.errors import UsageError
from megatron_ext.inference.model import LanguageModel
from megatron_ext.job.inputs import open_inputs
from megatron_ext.job.start import Job, prepare
from megatron_ext.launch.environment import restoring_environment
from megatron_ext.launch.machine import Machine
from megatron_ext.rules.layout import PIPELINE_SHAPES

# No schedule, data or optimizer. Compiling takes longer than most such jobs run.
WEIGHTS_ONLY = """
    --use-checkpoint-args --skip-train --finetune --micro-batch-size 1 --no-initialization
    --no-load-optim --mock-data --no-compile --auto-detect-ckpt-format
"""
# The model shares the job's process groups and batches, and so must have these as the job does.
_LIKE_THE_JOB = f"""
    bf16 fp16 seq_length tensor_model_parallel_size pipeline_model_parallel_size
    context_parallel_size expert_model_parallel_size expert_tensor_parallel_size sequence_parallel
    {PIPELINE_SHAPES}
"""


def load_frozen_model(
    job: Job, path: str | os.PathLike[str], *flags: str, merges: bool = False
) -> list[Any]:
    """This rank's chunks of the checkpoint at `path`, in the job's layout.

    Every rank must call it, once Megatron has built its process groups. The job's own random
    state is left as it is. `flags` are added to those that the checkpoint holds. With
    `merges`, adapters go into their weights, as for generating.
    """
    command = _command_for(job, os.fspath(path), flags, _LIKE_THE_JOB.split())
    chunks = _load(job, command, path)
    for feature in command.active if merges else ():
        feature.for_inference(LanguageModel.in_job(job, chunks))
    return chunks


def load_partner(model: LanguageModel, path: str) -> LanguageModel:
    """A model to decode beside `model`. It has positions of its own."""
    job = model.job
    assert job is not None
    shared = [dest for dest in _LIKE_THE_JOB.split() if dest != "seq_length"]
    if job.command.given("max_position_embeddings"):
        shared.append("max_position_embeddings")
    command = _command_for(job, path, (), shared)
    chunks = _load(job, command, path)
    if has_score_head(command.args):
        raise UsageError(f"{path} holds a reward model, which predicts no tokens.")
    partner = LanguageModel.in_job(job, chunks)
    partner.max_length = command.args.max_position_embeddings
    partner.checks_logits = model.checks_logits
    for feature in command.active:
        feature.for_inference(partner)
    return partner


def _load(job: Job, command: Command, path: str | os.PathLike[str]) -> list[Any]:
    with restoring_environment():
        inputs = open_inputs(command, prepare(command, Machine.detect()))
    if inputs is None or command.problems:
        raise UsageError(*command.problems)
    ours, theirs = job.inputs.tokenizer, inputs.tokenizer
    size = ours.vocab_size
    if theirs.vocab_size != size or theirs.fingerprint(size) != ours.fingerprint(size):
        raise UsageError(
            f"{path} has another tokenizer than this run, so its ids mean other things."
        )
    config = inputs.configs.config
    groups = ProcessGroupCollection.use_mpu_process_groups()
    with as_the_current_run(command.args, config):
        builder = config.model.get_builder_cls()(config.model)
        chunks = builder.build_distributed_models(groups, wrap_with_ddp=False)
        load_into(command, inputs.checkpoint, checkpointing.load_checkpoint, chunks, None, None)
    return [chunk.eval().requires_grad_(False) for chunk in chunks]


def _command_for(job: Job, path: str, flags: tuple[str, ...], shared: list[str]) -> Command:
    args = job.command.args
    words = [
        *WEIGHTS_ONLY.split(),
        f"--load={path}",
        f"--device={args.device}",
        f"--transformer-impl={args.transformer_impl}",
        f"--rank={args.rank}",
        f"--world-size={args.world_size}",
        f"--local-rank={args.local_rank}",
        *job.command.words_for([*shared, "external_gpu_device_mapping"]),
    ]
    command = read_command([*words, *flags])
    command.reads_data = False
    return command
