"""From a parsed command to one that is fit to run."""

import re
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from megatron.core.config import set_experimental_flag
from megatron.training.config import PretrainConfigContainer
from megatron.training.global_vars import set_args

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.legacy.idioms import read_old_idioms
from megatron_ext.arguments.resolved import resolved_settings
from megatron_ext.arguments.settings import CALLER
from megatron_ext.arguments.tuning_rules import adapt_to_tuning, tuning_problems
from megatron_ext.checkpoints.resuming import resume_if_saved, settle_step
from megatron_ext.checkpoints.stored_args import apply_checkpoint_args
from megatron_ext.compat.patches import patched
from megatron_ext.errors import UsageError
from megatron_ext.features.retro.project import apply_project
from megatron_ext.features.retro.rules import follow_nvte_variables, retro_problems
from megatron_ext.launch.machine import Machine
from megatron_ext.rules import values as rules
from megatron_ext.rules.hardware import fit_to_machine, with_connections
from megatron_ext.rules.layout import misfits
from megatron_ext.rules.no_effect import idle_flags
from megatron_ext.rules.saving import run_problems
from megatron_ext.rules.support import unsupported
from megatron_ext.rules.translation import translate
from megatron_ext.rules.upstream import finalized, upstream_config


def validate(
    command: Command,
    machine: Machine | None = None,
    defaults: Mapping[str, Any] | None = None,
    *more_rules: Callable[[Command], Iterator[str]],
) -> PretrainConfigContainer | None:
    """Adapt and check the command in place. Returns its config, unless it has `problems`."""
    args, machine = command.args, machine or Machine.detect()
    _apply_callers_defaults(command, defaults or {})
    if args.use_checkpoint_args:
        apply_checkpoint_args(command)
    read_old_idioms(command)
    command.resolved = resolved_settings(command)
    resume_if_saved(command)
    settle_step(command)
    command.problems += rules.out_of_range(command)
    command.problems += rules.misplaced_rank(command)
    apply_project(command)
    adapt_to_tuning(command)
    fit_to_machine(command, machine)
    follow_nvte_variables(command)
    translate(command, machine)
    command.problems += run_problems(command, machine)
    own_rules = (
        rules.conflicts,
        rules.indivisible,
        misfits,
        unsupported,
        retro_problems,
        tuning_problems,
    )
    for rule in (rules.missing_sizes, *more_rules, *own_rules):
        command.problems += rule(command)

    command.notices += idle_flags(command)

    try:
        with (
            with_connections(command, machine),
            patched(cpu=args.device == "cpu", assumed=machine.assumed),
        ):
            config = upstream_config(command)
            command.final = finalized(config, command)
            command.problems += rules.impossible_schedule(command, command.final)
    except UsageError as error:
        command.problems += [new for new in error.problems if _is_news(new, command.problems)]
        return None
    return None if command.problems else config


def _apply_callers_defaults(command: Command, defaults: Mapping[str, Any]) -> None:
    args = command.args
    command.restore_removed()
    for dest, default in command.own_defaults.items():
        is_declared = dest in command.actions
        if is_declared and not command.given(dest) and command.parser.get_default(dest) != default:
            command.choose(dest, getattr(args, dest), CALLER)
    for dest, value in defaults.items():
        if getattr(args, dest, None) is None:
            command.choose(dest, value, CALLER)


def _is_news(problem: str, known: list[str]) -> bool:
    """Upstream stops at its first complaint, which is often one of ours in other words."""
    flags, known_flags = (set(re.findall(r"--[\w-]+", text)) for text in (problem, " ".join(known)))
    incomplete = any(text.startswith(("missing", "unknown")) for text in known)
    return not known or (bool(flags) and not flags & known_flags and not incomplete)


def register(args: Namespace) -> None:
    """Make the arguments what Megatron's `get_args()` returns."""
    set_args(args)
    set_experimental_flag(args.enable_experimental)
