"""From a checkpoint to a model, through Megatron's own start-up and loader."""

import functools
import io
import os
import sys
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
from megatron_ext.arguments.upstream import blaming_set_up
from megatron_ext.errors import UsageError
from megatron_ext.inference.model import LanguageModel
from megatron_ext.training.config import embedding_ranks
from megatron_ext.training.job import started

# Compiling takes longer than most of these jobs, and decoding changes its shapes at every step.
_WEIGHTS_ONLY = """
    --use-checkpoint-args --skip-train --finetune --micro-batch-size 1 --no-initialization
    --no-load-optim --mock-data --no-compile --auto-detect-ckpt-format
"""


@contextmanager
def open_checkpoint(folder: str | os.PathLike[str], *flags: str) -> Iterator[LanguageModel]:
    """The model in `folder`, in the layout and precision of `flags`. It lives for the block."""
    command = read_command([*_WEIGHTS_ONLY.split(), *_location(os.fspath(folder)), *flags])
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
        vocabulary = min(tokenizer.vocab_size + args.extra_vocab_size, config.model.vocab_size)
        with redirect_stdout(results):
            yield LanguageModel(
                gpt, tokenizer, vocabulary, args.max_position_embeddings, args.seq_length
            )


def _location(folder: str) -> list[str]:
    """The flags for a run's folder, or for one step's folder inside it."""
    path = Path(folder).absolute()
    step = path.name.removeprefix("iter_")
    if checkpoint_exists(folder):
        return [f"--load={folder}"]
    if path.name.startswith("iter_") and step.isdecimal() and checkpoint_exists(str(path.parent)):
        return [f"--load={path.parent}", "--ckpt-step", str(int(step))]
    is_hugging_faces = (path / "config.json").exists() and any(path.glob("*.safetensors"))
    hint = " That is a Hugging Face model: see megatron-ext import-hf." * is_hugging_faces
    raise UsageError(f"--load {folder}: no checkpoint there.{hint}")
