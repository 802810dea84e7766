"""From words to a `Command`."""

import dataclasses
import difflib
import os
import shlex
from argparse import Action, ArgumentParser
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.legacy.flags import FlagMigration, migration_of
from megatron_ext.arguments.parser import ArgumentsProvider, add_options, build_parser
from megatron_ext.arguments.settings import Setting, split_words
from megatron_ext.arguments.yaml.merging import ConfigFile, read_config_files, settings_from_configs
from megatron_ext.errors import Omission, UsageError
from megatron_ext.feature import Task, registered_features
from megatron_ext.launch.ranks import fill_in_ranks, require_numbers
from megatron_ext.registry import load_plugin

_HELP = ("-h", "--help")


def read_command(
    argv: Sequence[str], provider: ArgumentsProvider | None = None, ignore_unknown: bool = False
) -> Command:
    """Parse `argv`. Mistakes are collected in the result's `problems`."""
    require_numbers(os.environ)
    command = Command(build_parser(provider))
    words = split_words(argv, command.parser._option_string_actions)
    files = read_config_files(command, words)
    # --plugin and --task add flags, so a command that has one is parsed again with those.
    others = [each for each in words if each.flag not in _HELP]
    with suppress(UsageError) if others != words else nullcontext():  # Help needs no other flag.
        _read(command, others, files, ignore_unknown)
    plugins = [load_plugin(name) for name in _own_value(command, "plugin") or []]
    task = _own_value(command, "megatron_ext_task")
    if plugins or task or others != words:
        command = Command(build_parser(provider))
        _read(command, words, files, ignore_unknown, task)
    if plugins:
        command.override("plugin", list(dict.fromkeys(plugins)))
    if task:
        command.restore_removed()
    for feature in command.features:
        feature.set_defaults()
    return command


def _own_value(command: Command, dest: str) -> Any:
    """`None` if a provider has taken the flag away, or has given it a meaning of its own."""
    is_ours = command.actions.get(dest) in getattr(command.parser, "own_actions", ())
    return getattr(command.args, dest, None) if is_ours else None


def _read(
    command: Command,
    words: list[Setting],
    files: list[ConfigFile],
    ignore_unknown: bool,
    task: str | None = None,
) -> None:
    from megatron.training.utils import setup_multi_storage_client  # Not for `read_tool_command`.

    command.features = [kind(command) for kind in registered_features()]
    for feature in command.features:
        if isinstance(feature, Task) and feature.task_name == task:
            for options in feature.own_options:
                add_options(command.parser, f"megatron_ext {feature.name}", options)
                command.own_defaults.update(vars(options()))
    typed = list(_recognized(command, words, ignore_unknown))
    inherited = list(_recognized(command, settings_from_configs(command, files, typed), False))
    if os.environ.get("USE_FLUX_OVERLAP", "0").lower() not in ("", "0", "false"):
        inherited.insert(0, Setting("--parallel-linear-impl", ("flux",), "USE_FLUX_OVERLAP"))
    # The last setting wins. Words before the first flag must stay in front, or a flag takes them.
    leading = [setting for setting in typed if not setting.flag]
    _parse(command, [*leading, *inherited, *typed[len(leading) :]], ignore_unknown)

    args = command.args
    if getattr(args, "yaml_cfg", None):
        args.yaml_cfg = None  # It is read. Upstream would take it as a sign to use only the file.
    fill_in_ranks(args, command.settings, os.environ)
    # Upstream's parse_args leaves these for its validation and its file access.
    args._is_global_batch_size_explicitly_specified = command.given("global_batch_size")
    if getattr(args, "disable_msc_deprecated", False):
        args.enable_msc = False
    with suppress(RuntimeError):  # Its package is missing, which is judged for the machine later.
        setup_multi_storage_client(getattr(args, "enable_msc", False))


def read_tool_command(
    parser: ArgumentParser,
    argv: Sequence[str],
    refused: Mapping[str, str] = {},
    unneeded: Mapping[str, str] = {},
) -> Command:
    """Parse another sub-command's flags. The mappings give flags that it lacks, and why."""
    command = Command(parser)
    settings = []
    for setting in split_words(argv, parser._option_string_actions):
        flag = setting.flag.replace("_", "-")
        if flag in refused:
            command.problems.append(f"{flag} is not supported. {refused[flag]}")
        elif flag in unneeded:
            command.notices.append(f"{flag} is not needed: {unneeded[flag]}")
        else:
            settings.append(setting)
    _parse(command, list(_recognized(command, settings, False)), False)
    command.check_own_ranges()
    return command


def _recognized(
    command: Command, settings: list[Setting], ignore_unknown: bool
) -> Iterator[Setting]:
    flags = command.parser._option_string_actions
    by_dashed_name = {flag.replace("_", "-"): flag for flag in flags}
    for setting in settings:
        dashed = setting.flag.replace("_", "-")
        flag = setting.flag if setting.flag in flags else by_dashed_name.get(dashed)
        # What a provider has declared is its own business.
        is_ours = flag is None or flags[flag].dest in command.own_defaults
        migration = (
            migration_of(dashed, setting.values, flag is not None) if command.own_defaults else None
        )
        if not setting.flag:
            yield setting
        elif (
            migration
            and is_ours
            and not (migration.kind == "gone" and flag is None and ignore_unknown)
        ):
            yield from _modernized(command, setting, migration)
        elif flag and not (ignore_unknown and _is_anothers_task(flags[flag], setting)):
            yield dataclasses.replace(setting, flag=flag)
        elif ignore_unknown:
            command.notices.append(f"ignoring the unknown flag {setting}")
        else:
            close = difflib.get_close_matches(setting.flag, flags, n=1, cutoff=0.7)
            hint = f"Did you mean {close[0]}?" if close else "--help WORD finds flags."
            command.problems.append(Omission(f"unknown flag {setting}. {hint}"))


def _is_anothers_task(action: Action, setting: Setting) -> bool:
    """Scripts that parse twice have a --task of their own, which the first parser passes over."""
    is_known = " ".join(setting.values) in (action.choices or ())
    return action.dest == "megatron_ext_task" and not is_known


def _modernized(command: Command, old: Setting, migration: FlagMigration) -> Iterator[Setting]:
    command.older_flags.add(old.flag.replace("_", "-"))
    if migration.last_release:
        command.date(migration.last_release, old.flag)
    if migration.kind == "gone":
        command.problems.append(f"{old} is gone from megatron-core 0.21. {migration.text}")
    elif migration.kind == "dropped":
        command.notices.append(f"{old} is dropped: {migration.text}.")
    else:
        flag, *words = migration.text.split()
        values = old.values if words == ["{}"] else tuple(words)
        new = Setting(flag, values, old.source)
        command.notices.append(f"{old} is now {shlex.join(new.words)}.")
        yield new


def _parse(command: Command, settings: list[Setting], ignore_unknown: bool) -> None:
    parser = command.parser
    takes_positionals = any(not action.option_strings for action in parser._actions)
    words: list[str] = []
    for setting in settings:
        action = parser._option_string_actions.get(setting.flag)
        if action is None:
            words += setting.values
            continue
        if action.dest == "help":
            from megatron_ext.arguments.help import show_help

            show_help(parser, setting.values)
        _note_repetition(command, action, setting)
        command.settings[action.dest] = setting
        if complaint := _wrong_count(action, setting, takes_positionals or ignore_unknown):
            command.problems.append(f"{setting}: {complaint}")
        else:
            words += setting.words

    try:
        command.args, strays = parser.parse_known_args(words)
    except UsageError as error:
        raise UsageError(*command.problems, *error.problems) from None
    for action, values, expectation in getattr(parser, "rejected", ()):
        fallback = Setting(action.dest, tuple(values))
        culprits = (
            s for s in settings if s.flag in action.option_strings and [*s.values] == values
        )
        command.problems.append(f"{next(culprits, fallback)}: {expectation}")
    if strays and ignore_unknown:
        command.notices.append(f"ignoring {shlex.join(strays)}")
    elif strays:
        command.problems.append(f"{shlex.join(strays)} belongs to no flag. Flags start with --.")


def _wrong_count(action: Action, setting: Setting, allow_more: bool) -> str | None:
    count = len(setting.values)
    wanted = 1 if action.nargs is None else action.nargs
    if wanted == "+" or (wanted == "*" and action.dest.endswith(("data_path", "spec"))):
        return None if count else "needs at least one value."
    if not isinstance(wanted, int) or count == wanted or (count > wanted and allow_more):
        return None
    if wanted == 0:
        return "this is a switch and takes no value. Give it alone, or leave it out."
    if count == 0:
        return "needs a value. Is a shell variable unset?"
    return f"takes {'one value' if wanted == 1 else f'{wanted} values'}, not {count}."


def _note_repetition(command: Command, action: Action, setting: Setting) -> None:
    earlier = command.settings.get(action.dest)
    accumulates = any(word in type(action).__name__ for word in ("Append", "Extend", "Count"))
    if earlier and earlier.source == setting.source and not accumulates:
        if (earlier.flag, earlier.values) == (setting.flag, setting.values):
            command.notices.append(f"{setting} is given twice.")
        else:
            command.notices.append(f"{earlier} is repeated as {setting}; the last one wins.")
