"""From a checkpoint to a model, through Megatron's own start-up and loader."""

import functools
import io
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from megatron.core.enums import ModelType
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.utils import unwrap_model
from megatron.training.checkpointing import checkpoint_exists
from megatron.training.initialize import initialize_megatron
from megatron.training.training import setup_model_and_optimizer

from megatron_ext.arguments.parsing import read_command
from megatron_ext.errors import UsageError
from megatron_ext.features.lora.adapters import merge_adapters
from megatron_ext.features.retro.project import read_project
from megatron_ext.inference.model import LanguageModel
from megatron_ext.job.model_config import embedding_ranks
from megatron_ext.job.start import started
from megatron_ext.rules.upstream import blaming_set_up

# Compiling takes longer than most of these jobs, and decoding changes its shapes at every step.
_WEIGHTS_ONLY = """
    --use-checkpoint-args --skip-train --finetune --micro-batch-size 1 --no-initialization
    --no-load-optim --mock-data --no-compile --auto-detect-ckpt-format
"""


@contextmanager
def open_checkpoint(folder: str | os.PathLike[str], *flags: str) -> Iterator[LanguageModel]:
    """The model in `folder`, in the layout and precision of `flags`. It lives for the block."""
    command = read_command([*_WEIGHTS_ONLY.split(), *_location(os.fspath(folder), flags), *flags])
    args, results = command.args, sys.stdout
    # Standard output is for results alone.
    chatter = sys.stderr if args.verbose else io.StringIO()
    with redirect_stdout(chatter), started(command, own_datasets=True) as job:
        config, tokenizer = job.config, job.files.tokenizer
        assert tokenizer is not None
        with blaming_set_up(command, lambda: False):
            initialize_megatron(
                training=True,
                store=job.meeting.store,
                get_embedding_ranks=functools.partial(embedding_ranks, config),
            )
            chunks, _, _ = setup_model_and_optimizer(
                ModelType.encoder_or_decoder,
                checkpointing_context={},
                cfg_container=config,
                pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
            )
        gpt = unwrap_model(chunks[0]).eval().requires_grad_(False)
        merge_adapters(gpt)
        vocabulary = min(tokenizer.vocab_size + args.extra_vocab_size, config.model.vocab_size)
        stored = job.files.checkpoint and job.files.checkpoint.args
        template = getattr(stored, "chat_template", None)
        lengths = args.max_position_embeddings, args.seq_length
        model = LanguageModel(gpt, tokenizer, vocabulary, *lengths, template)
        if args.retro_add_retriever:
            _attach_retriever(model, args)
        with redirect_stdout(results):
            yield model


def _attach_retriever(model: LanguageModel, args: Namespace) -> None:
    from megatron_ext.features.retro.retriever import Retriever

    if not args.retro_project_dir:
        raise UsageError("this Retro model was trained on mock data. Pass --retro-project-dir.")
    project = read_project(args.retro_project_dir)
    if project.chunk_length != args.retro_chunk_length:
        raise UsageError(
            f"{project.folder} has chunks of {project.chunk_length} tokens, and the model was "
            f"trained on chunks of {args.retro_chunk_length}."
        )
    sizes = args.retro_num_neighbors, args.retro_num_retrieved_chunks
    model.retriever = Retriever(project, model.tokenizer, *sizes, model.device)


def _location(folder: str, flags: tuple[str, ...]) -> list[str]:
    """The flags for a run's folder, or for one step's folder inside it."""
    path = Path(folder).absolute()
    step = path.name.removeprefix("iter_")
    if checkpoint_exists(folder):
        return [f"--load={folder}"]
    if path.name.startswith("iter_") and step.isdecimal() and checkpoint_exists(str(path.parent)):
        if "--ckpt-step" in flags:
            raise UsageError(f"--load {folder} names its step already. Leave --ckpt-step out.")
        return [f"--load={path.parent}", "--ckpt-step", str(int(step))]
    is_hugging_faces = (path / "config.json").exists() and any(path.glob("*.safetensors"))
    hint = " That is a Hugging Face model: see megatron-ext import-hf." * is_hugging_faces
    raise UsageError(f"--load {folder}: no checkpoint there.{hint}")
