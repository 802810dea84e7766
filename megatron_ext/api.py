"""The public functions. Each loads Megatron when it is called, not when it is imported."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from megatron_ext.arguments.removal import remove_original_params
from megatron_ext.arguments.start_up import load_megatron_for
from megatron_ext.drop_in import let_go
from megatron_ext.errors import UsageError, print_notices, reporting_mistakes

if TYPE_CHECKING:
    from megatron.training.callbacks import Callback

__all__ = ["parse_and_validate_args", "parse_args", "pretrain", "remove_original_params"]


def parse_args(
    extra_args_provider: Callable[[ArgumentParser], ArgumentParser] | None = None,
    ignore_unknown_args: bool = False,
) -> Namespace:
    """Parse `sys.argv` as Megatron does. Nothing is adapted until Megatron validates the result."""
    let_go()
    with reporting_mistakes():
        load_megatron_for(sys.argv[1:])
        from megatron_ext.arguments.parsing import read_command
        from megatron_ext.drop_in.script import Script

        command = read_command(sys.argv[1:], extra_args_provider, ignore_unknown_args)
        if command.problems:
            raise UsageError(*command.problems)
        if command.args.rank == 0:
            print_notices(command.notices)
        Script(command).await_validation()
        return command.args


def parse_and_validate_args(
    extra_args_provider: Callable[[ArgumentParser], ArgumentParser] | None = None,
    ignore_unknown_args: bool = False,
    args_defaults: Mapping[str, Any] | None = None,
) -> Namespace:
    """Parse `sys.argv`, adapt it to this machine, check it, and register it for `get_args()`.

    `args_defaults` supplies the arguments that would otherwise be `None`.
    """
    let_go()
    with reporting_mistakes():
        load_megatron_for(sys.argv[1:])
        from megatron_ext.arguments.parsing import read_command
        from megatron_ext.drop_in.script import Script

        command = read_command(sys.argv[1:], extra_args_provider, ignore_unknown_args)
        Script(command).validate(args_defaults)
        return command.args


def pretrain(
    argv: Sequence[str] | None = None,
    *,
    extra_args_provider: Callable[[ArgumentParser], ArgumentParser] | None = None,
    args_defaults: Mapping[str, Any] | None = None,
    forward_step: Callable[..., Any] | None = None,
    dataset_provider: Callable[..., Any] | None = None,
    callbacks: Iterable[Callback] = (),
    model_builder: type | None = None,
    model_provider: Callable[..., Any] | None = None,
) -> None:
    """Train a GPT through Megatron's own `pretrain()`. It can be called again afterwards.

    Args:
        argv: The flags; `sys.argv[1:]` by default.
        extra_args_provider: Takes the parser, adds or removes arguments, and returns it.
        args_defaults: Values for the arguments that would otherwise be `None`.
        forward_step: Megatron's `(data_iterator, model) -> (output, loss_function)`.
        dataset_provider: Megatron's `(sample_counts) -> (train, valid, test)`.
        callbacks: Instances of `megatron.training.callbacks.Callback`.
        model_builder: A subclass of `megatron.training.models.gpt.GPTModelBuilder`.
        model_provider: Megatron's `(pre_process, post_process, ...) -> model`.
    """
    flags = sys.argv[1:] if argv is None else [str(word) for word in argv]
    let_go()
    with reporting_mistakes():
        load_megatron_for(flags)
        from megatron_ext.arguments.parsing import read_command
        from megatron_ext.training.run import train_with_restarts

        def read() -> Any:
            command = read_command(flags, extra_args_provider)
            if model_builder or model_provider:
                from megatron_ext.toolkit.callers_model import CallersModel

                command.features.append(CallersModel(command, model_builder, model_provider))
            return command

        train_with_restarts(read, args_defaults, forward_step, dataset_provider, list(callbacks))
