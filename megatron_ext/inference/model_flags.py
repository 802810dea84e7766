"""The flags with which a sub-command names a checkpoint, and says how to run it."""

import functools
import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch.distributed as dist
from megatron.training.argument_utils import ArgumentGroupFactory

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.parser import borrow_arguments
from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.errors import UsageError, print_notices
from megatron_ext.inference.loading import open_checkpoint
from megatron_ext.inference.model import LanguageModel
from megatron_ext.inference.options import NeighborOptions

# The architecture is the checkpoint's. These are what a training run's flags can add to it.
_BORROWED = """
    load ckpt_step device bf16 fp16 tensor_model_parallel_size expert_model_parallel_size
    max_position_embeddings tokenizer_type tokenizer_model vocab_file merge_file vocab_size
    eod_token rank world_size local_rank dist_url verbose transformer_impl
    trust_remote_code retro_project_dir retro_num_neighbors retro_attention_gate use_ema
    base_checkpoint
"""


def add_model_flags(parser: ArgumentParser) -> ArgumentParser:
    borrow_arguments(parser, "model", _BORROWED.split())
    ArgumentGroupFactory(NeighborOptions).build_group(parser, "Retro")
    return parser


@contextmanager
def open_model(command: Command, *more_flags: str) -> Iterator[LanguageModel]:
    """Raises the command's problems first, since loading takes a while."""
    if not command.args.load:
        command.problems.append("missing --load DIR.")
    if command.problems:
        raise UsageError(*command.problems)
    given = [dest for dest in _BORROWED.split() if command.given(dest) and dest != "load"]
    words = [word for dest in given for word in command.settings[dest].words]
    with open_checkpoint(command.args.load, *more_flags, *words) as model:
        asked = [dest for dest in ("show_neighbors", "retro_project_dir") if command.given(dest)]
        if asked and not model.retriever:
            raise UsageError(f"{command.flag(asked[0])} is for Retro, and this model is a GPT.")
        if model.retriever and command.args.show_neighbors and dist.get_rank() == 0:
            model.retriever.witness = functools.partial(_show_neighbors, model.tokenizer)
        if dist.get_rank() == 0:
            print_notices(command.notices)
        yield model


def _show_neighbors(tokenizer: Tokenizer, chunk: np.ndarray, neighbors: np.ndarray) -> None:
    for label, tokens in [("chunk", chunk), *(("  neighbour", each) for each in neighbors)]:
        text = tokenizer.detokenize(tokens[tokens != tokenizer.eod].tolist())
        print(f"{label}: {text!r}", file=sys.stderr)
