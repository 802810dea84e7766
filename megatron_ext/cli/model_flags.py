"""The flags with which a sub-command names a checkpoint, and says how to run it."""

from argparse import ArgumentParser
from contextlib import AbstractContextManager

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.parser import borrow_arguments
from megatron_ext.errors import UsageError
from megatron_ext.inference.loading import open_checkpoint
from megatron_ext.inference.model import LanguageModel

# The architecture is the checkpoint's. These are what a training run's flags can add to it.
_BORROWED = """
    load ckpt_step device bf16 fp16 tensor_model_parallel_size expert_model_parallel_size
    max_position_embeddings tokenizer_type tokenizer_model vocab_file merge_file vocab_size
    eod_token rank world_size local_rank dist_url verbose transformer_impl
"""


def add_model_flags(parser: ArgumentParser) -> ArgumentParser:
    borrow_arguments(parser, "model", _BORROWED.split())
    return parser


def open_model(command: Command, *more_flags: str) -> AbstractContextManager[LanguageModel]:
    """Raises the command's problems first, since loading takes a while."""
    if not command.args.load:
        command.problems.append("missing --load DIR.")
    if command.problems:
        raise UsageError(*command.problems)
    given = [dest for dest in _BORROWED.split() if command.given(dest) and dest != "load"]
    words = [word for dest in given for word in command.settings[dest].words]
    return open_checkpoint(command.args.load, *more_flags, *words)
