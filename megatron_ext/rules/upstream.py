"""Upstream's own validation and config, with its complaints turned into a user's problems."""

import copy
import io
import os
import re
import traceback
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass

from megatron.core.dist_checkpointing.core import CheckpointingException
from megatron.core.transformer import ModuleSpec
from megatron.training.argument_utils import (
    gpt_data_config_from_args,
    model_config_from_args,
    pretrain_cfg_container_from_args,
)
from megatron.training.arguments import validate_args
from megatron.training.config import PretrainConfigContainer
from torch.distributed.checkpoint import CheckpointException

from megatron_ext.arguments.command import Command
from megatron_ext.compat.quiet import is_routine_warning
from megatron_ext.errors import Problem, UsageError
from megatron_ext.launch.environment import restoring_environment

# Our choices, and the choice of upstream's that each builds on.
UPSTREAM_CHOICES = {
    ("transformer_impl", "torch"): "local",
    ("normalization", "LightopRMSNorm"): "RMSNorm",
}


@dataclass(frozen=True)
class Configs:
    config: PretrainConfigContainer
    """What `pretrain()` is handed."""
    final: PretrainConfigContainer
    """A copy with the values that `pretrain()` will derive, such as the schedule in samples."""


def upstream_configs(command: Command) -> Configs:
    """Run `validate_args` on the command's arguments, and build what `pretrain()` takes."""
    args = command.args
    with _as_upstream_knows_them(args), _listening(command), as_usage_error(command):
        validate_args(args)
        model, data = model_config_from_args(args), gpt_data_config_from_args(args)
        config = pretrain_cfg_container_from_args(args, model, data_cfg=data)
        config.validate()
    return Configs(config, finalized(config, command))


def finalized(config: PretrainConfigContainer, command: Command) -> PretrainConfigContainer:
    # A --spec is shared, since it can hold what cannot be copied.
    specs = [value for value in vars(config.model).values() if isinstance(value, ModuleSpec)]
    config = copy.deepcopy(config, {id(spec): spec for spec in specs})
    with (
        restoring_environment(),
        as_usage_error(command),
        warnings.catch_warnings(action="ignore"),
        redirect_stdout(io.StringIO()),
    ):
        os.environ["WORLD_SIZE"] = str(command.args.world_size)
        config.finalize()
    return config


@contextmanager
def _as_upstream_knows_them(args: Namespace) -> Iterator[None]:
    ours = [(dest, value) for dest, value in UPSTREAM_CHOICES if getattr(args, dest) == value]
    for dest, value in ours:
        setattr(args, dest, UPSTREAM_CHOICES[dest, value])
    try:
        yield
    finally:
        for dest, value in ours:
            setattr(args, dest, value)


@contextmanager
def _listening(command: Command) -> Iterator[None]:
    """Keep upstream's warnings as notices, and its dump of all arguments for --verbose."""
    silence = nullcontext() if command.args.verbose else redirect_stdout(io.StringIO())
    with warnings.catch_warnings(record=True) as caught, silence:
        warnings.simplefilter("always", UserWarning)
        yield
    for message in dict.fromkeys(" ".join(str(warning.message).split()) for warning in caught):
        if command.args.verbose or not is_routine_warning(message):
            command.notices.append(message)


@contextmanager
def as_usage_error(command: Command) -> Iterator[None]:
    """Upstream states its rules as assertions, some without a word of explanation."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        if isinstance(error, UsageError) or "megatron_ext" in frames[-1].filename.split("/")[-3:]:
            raise
        raise UsageError(_explain(command, error, frames)) from error


@contextmanager
def set_up_errors_as_usage(command: Command, has_started: Callable[[], bool]) -> Iterator[None]:
    """More of upstream's rules apply only once it builds the model and loads the checkpoint."""
    refusals = (
        AssertionError,
        ValueError,
        NotImplementedError,
        ImportError,
        CheckpointingException,
    )
    try:
        yield
    except (*refusals, CheckpointException) as error:
        frames = traceback.extract_tb(error.__traceback__)
        by_upstream = "/megatron/" in frames[-1].filename or isinstance(error, CheckpointException)
        if has_started() or command.args.verbose or not by_upstream:
            raise
        if isinstance(error, CheckpointException):
            reason = next(iter(error.failures.values()))[0]
            raise UsageError(f"cannot load the checkpoint: {reason}") from error
        explanation = _explain(command, error, frames)
        raise UsageError(f"{explanation} (--verbose shows where)") from error


def _explain(command: Command, error: BaseException, frames: traceback.StackSummary) -> Problem:
    """Upstream names fields, in its message or only in the condition that it asserts."""
    message = "" if isinstance(error, SystemExit) else " ".join(str(error).split())
    if not isinstance(error, AssertionError | ValueError | RuntimeError) and message:
        message = f"{type(error).__name__}: {message}"
    condition = " ".join((frames[-1].line or "").split()).removeprefix("assert ")
    names = re.findall(r"[a-z][a-z0-9_]+", f"{message} {condition}".replace("-", "_"))
    dests = list(filter(command.given, dict.fromkeys(names)))
    flags = ", ".join(map(command.spell, dests)) or "these flags"
    text = message or "it requires " + re.sub(r"\b(args|self|config)\.", "", condition)
    return Problem(f"Megatron refuses {flags}: {text}", *dests)
