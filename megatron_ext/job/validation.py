"""From a parsed command to one that is fit to run."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from megatron.core.config import set_experimental_flag
from megatron.training.global_vars import set_args

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.legacy.idioms import read_old_idioms
from megatron_ext.arguments.resolved import resolved_settings
from megatron_ext.arguments.settings import CALLER
from megatron_ext.checkpoints.resuming import resume_if_saved, settle_step
from megatron_ext.checkpoints.stored_args import apply_checkpoint_args
from megatron_ext.compat.patch import Situation
from megatron_ext.compat.patches import patched
from megatron_ext.errors import Omission, UsageError, collecting, dests_of
from megatron_ext.launch.machine import Machine
from megatron_ext.rules import layout, values
from megatron_ext.rules.hardware import fit_to_machine, with_connections
from megatron_ext.rules.no_effect import idle_flags
from megatron_ext.rules.saving import saving_problems
from megatron_ext.rules.support import unsupported
from megatron_ext.rules.translation import translate
from megatron_ext.rules.upstream import Configs, upstream_configs

_RULES = (
    values.conflicts,
    values.rival_tasks,
    layout.indivisible,
    layout.inconsistent,
    unsupported,
)


def validate(
    command: Command,
    machine: Machine | None = None,
    defaults: Mapping[str, Any] | None = None,
    *more_rules: Callable[[Command], Iterator[str]],
) -> Configs | None:
    """Adapt and check the command in place. Returns its configs, unless it has `problems`."""
    machine = machine or Machine.detect()
    adapt(command, machine, defaults, *more_rules)
    situation = Situation(command.args, is_running=False, assumes_a_cluster=machine.assumed)
    try:
        with with_connections(command, machine), patched(situation):
            configs = upstream_configs(command)
    except UsageError as error:
        command.problems += [new for new in error.problems if _is_news(new, command.problems)]
        return None
    command.problems += values.impossible_schedule(command, configs.final)
    return None if command.problems else configs


def adapt(
    command: Command,
    machine: Machine,
    defaults: Mapping[str, Any] | None = None,
    *more_rules: Callable[[Command], Iterator[str]],
) -> None:
    """All that comes before upstream's own validation."""
    args = command.args
    _apply_callers_defaults(command, defaults or {})
    for feature in command.active:
        feature.find_model()
    if args.use_checkpoint_args:
        apply_checkpoint_args(command)
    read_old_idioms(command)
    # Taken now, so that the saved config holds nothing that follows from files or this machine.
    command.resolved = resolved_settings(command)

    resume_if_saved(command)
    settle_step(command)
    values.check_ranges(command)
    command.problems += values.misplaced_rank(command)
    for feature in command.active:
        with collecting(command.problems):
            feature.adapt()
    fit_to_machine(command, machine)
    translate(command, machine)

    command.problems += saving_problems(command)
    for rule in (values.missing_sizes, *more_rules, *_RULES):
        command.problems += rule(command)
    for feature in command.active:
        command.problems += feature.problems()
    command.notices += idle_flags(command)


def _apply_callers_defaults(command: Command, defaults: Mapping[str, Any]) -> None:
    args = command.args
    command.restore_removed()
    # As `get_default` gives them. That searches all flags, which is slow for each of a thousand.
    actions = (each for each in reversed(command.parser._actions) if each.default is not None)
    current = command.parser._defaults | {action.dest: action.default for action in actions}
    for dest, default in command.own_defaults.items():
        if dest in command.actions and not command.given(dest) and current.get(dest) != default:
            command.override(dest, getattr(args, dest), CALLER)
    for dest, value in defaults.items():
        if getattr(args, dest, None) is None:
            command.override(dest, value, CALLER)


def _is_news(problem: str, known: list[str]) -> bool:
    """Upstream stops at its first complaint, which is often one of ours in other words."""
    if not known:
        return True
    if any(isinstance(each, Omission) for each in known):
        return False
    dests = dests_of([problem])
    return bool(dests) and not dests & dests_of(known)


def register(args: Namespace) -> None:
    """Make the arguments what Megatron's `get_args()` returns."""
    set_args(args)
    set_experimental_flag(args.enable_experimental)
