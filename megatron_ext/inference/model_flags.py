"""The flags with which a sub-command names a checkpoint, and says how to run it."""

from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import Use
from megatron_ext.arguments.parser import add_feature_options, borrow_arguments, feature_dests
from megatron_ext.errors import UsageError, print_notices
from megatron_ext.feature import Feature, registered_features
from megatron_ext.inference.loading import open_checkpoint
from megatron_ext.inference.model import LanguageModel

# The architecture is the checkpoint's. These are what a training run's flags can add to it.
_BORROWED = """
    load ckpt_step device bf16 fp16 tensor_model_parallel_size expert_model_parallel_size
    max_position_embeddings tokenizer_type tokenizer_model vocab_file merge_file vocab_size
    eod_token rank world_size local_rank dist_url verbose transformer_impl
    trust_remote_code base_checkpoint
"""


def add_model_flags(parser: ArgumentParser) -> ArgumentParser:
    borrow_arguments(parser, "model", _BORROWED.split())
    add_feature_options(parser, Use.INFERENCE)
    return parser


def model_finders(command: Command) -> list[Feature]:
    """The features that a sub-command's flags turn on to name its model."""
    return [
        kind(command)
        for kind in registered_features()
        if kind.find_model is not Feature.find_model and getattr(command.args, kind.switch, None)
    ]


def find_checkpoint(command: Command) -> None:
    """Set `load`. The command's problems are raised first, since a conversion takes a while."""
    finders = model_finders(command)
    if not (command.args.load or finders):
        command.problems.append("missing --load DIR.")
    if command.problems:
        raise UsageError(*command.problems)
    for feature in finders:
        feature.find_model()


@contextmanager
def open_model(
    command: Command, *more_flags: str, prefers_cache: bool = False
) -> Iterator[LanguageModel]:
    find_checkpoint(command)
    dests = [dest for dest in _BORROWED.split() if dest != "load"]
    words = command.words_for([*dests, *feature_dests(Use.INFERENCE)])
    with open_checkpoint(
        command.args.load, *more_flags, *words, prefers_cache=prefers_cache
    ) as model:
        if dist.get_rank() == 0:
            print_notices(command.notices)
        model.checks_logits = True
        yield model
