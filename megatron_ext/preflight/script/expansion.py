"""Turns a command line with --script into the one that the script would have trained with."""

import contextlib
import dataclasses
import math
import os
import sys
from collections.abc import Iterator, Sequence

from megatron_ext.arguments.exclusive import EXCLUSIVE
from megatron_ext.arguments.options import flag_of
from megatron_ext.arguments.settings import Setting, split_words
from megatron_ext.errors import UsageError, print_notices
from megatron_ext.launch.environment import restoring_environment
from megatron_ext.launch.ranks import LAUNCHER_VARIABLES
from megatron_ext.preflight.script import stand_in
from megatron_ext.preflight.script.options import ScriptOptions
from megatron_ext.preflight.script.running import TrainingCall, training_call

# These describe the cluster's software, folders and network. A rehearsal must use this machine's.
_OUR_VARIABLES = {"PATH", "HOME", "TMPDIR", "BASH_ENV", "VIRTUAL_ENV", *LAUNCHER_VARIABLES}
_OUR_PREFIXES = ("PYTHON", "LD_", "MASTER_", "GLOO_", "OMP_", "TORCHINDUCTOR_", "TRITON_")
_PER_SPLIT_DATA = ("train_data_path", "valid_data_path", "test_data_path")
# The endings of flags whose values are always paths, and of those whose values can be.
_PATHS = ("-save", "-load", "-dir", "-file", "-checkpoint", "-cache-path")
_MAYBE_PATHS = ("-path", "-config", "-cfg", "-model", "-template", "-plugin")


@contextlib.contextmanager
def expanded(argv: Sequence[str]) -> Iterator[list[str]]:
    """Inside, this process has the folder and the environment of the script's training call."""
    words = list(argv)
    end = words.index("--") if "--" in words else len(words)
    settings = split_words(words[:end], ["-h"])
    own = [each for each in settings if _dest(each) in ScriptOptions.facts()]
    if not own or any(each.flag in ("-h", "--help") for each in settings):
        yield words
        return
    options = _options(own)
    typed = [each for each in settings if each not in own]
    if typed and not typed[0].flag:
        raise UsageError(
            f"{typed[0].values[0]} belongs to no flag. The script's words go after --."
        )
    call = training_call(options, words[end + 1 :])
    if not os.path.samefile(call.folder, "."):
        typed = [_with_absolute_paths(each) for each in typed]
    flags = _merged(call, typed)
    print_notices(list(_notices(options, call, typed)))
    with _as_in(call):
        yield flags


def _dest(setting: Setting) -> str:
    return setting.flag.lstrip("-").replace("-", "_")


def _options(settings: list[Setting]) -> ScriptOptions:
    """Read by hand, since the script's variables must be set before the parser loads Megatron."""
    options = ScriptOptions()
    for setting in settings:
        if len(setting.values) != 1:
            raise UsageError(f"{setting}: takes one value. The script's own words go after --.")
        if _dest(setting) == "script":
            options.script = setting.values[0]
            continue
        kind, noun = (
            (int, "a whole number") if _dest(setting) == "script_call" else (float, "a number")
        )
        try:
            number = kind(setting.values[0])
        except ValueError:
            number = 0
        if not 0 < number < math.inf:
            raise UsageError(f"{setting} must be {noun} above 0.")
        setattr(options, _dest(setting), number)
    if options.script is None:
        raise UsageError(f"{settings[0]} needs --script.")
    return options


def _with_absolute_paths(setting: Setting) -> Setting:
    """A typed path starts from where it was typed, and not from where the script has gone."""
    flag = flag_of(_dest(setting))
    is_switch_or_choice = flag.startswith("--no-") or not flag.endswith(_PATHS + _MAYBE_PATHS)
    if is_switch_or_choice:
        return setting
    values = []
    for value in setting.values:
        is_here = os.path.exists(value) or os.path.exists(f"{value}.idx")
        is_path = is_here or (flag.endswith(_PATHS) and "://" not in value)
        values.append(os.path.abspath(value) if value and is_path else value)
    return dataclasses.replace(setting, values=tuple(values))


def _merged(call: TrainingCall, typed: list[Setting]) -> list[str]:
    """A typed flag replaces the script's, and its rivals, as it would those of a YAML file."""
    dests = set(map(_dest, typed))
    replaced = dests - {"config", "plugin"}  # These add up.
    for group in EXCLUSIVE:
        if dests & set(group):
            replaced |= set(group)
    if dests & {"mock_data", "data_path", "data_args_path"}:
        replaced |= set(_PER_SPLIT_DATA)
    if dests & set(_PER_SPLIT_DATA):
        replaced |= {"split", "mock_data", "data_path", "data_args_path"}
    if "train_data_path" in dests and "per_split_data_args_path" not in dests:
        replaced.add("per_split_data_args_path")
    settings = [each for each in split_words(call.flags) if _dest(each) not in replaced] + typed
    if "world_size" not in map(_dest, settings):
        settings.append(Setting("--world-size", (str(call.world_size),)))
    return [word for each in settings for word in (each.words if each.flag else each.values)]


def _notices(options: ScriptOptions, call: TrainingCall, typed: list[Setting]) -> Iterator[str]:
    text = f"{options.script} calls {call.program}"
    if not os.path.samefile(call.folder, "."):
        text += f" in {call.folder}"
    if "world_size" not in map(_dest, [*typed, *split_words(call.flags)]):
        text += f" with a world size of {call.world_size} ({call.reason})"
    yield (
        f"{text}. It was stopped there; --script-call {options.script_call + 1} reads its next "
        "training call, if it has one."
    )
    for command in call.skipped:
        yield f"{options.script}: not run: {command}"


def _is_ours(variable: str) -> bool:
    return variable in _OUR_VARIABLES or variable.startswith((*_OUR_PREFIXES, stand_in.PREFIX))


@contextlib.contextmanager
def _as_in(call: TrainingCall) -> Iterator[None]:
    ours = {name: value for name, value in os.environ.items() if _is_ours(name)}
    theirs = {name: value for name, value in call.environment.items() if not _is_ours(name)}
    with restoring_environment(), contextlib.chdir(call.folder):
        os.environ.clear()
        os.environ.update(ours | theirs)
        # For --spec and --plugin. A folder with a Megatron of its own must not be mixed with ours.
        folders = [
            os.path.dirname(call.program),
            *call.environment.get("PYTHONPATH", "").split(":"),
        ]
        before = list(sys.path)
        for folder in map(os.path.abspath, folders):
            if os.path.isdir(folder) and not os.path.isdir(os.path.join(folder, "megatron")):
                sys.path.append(folder)
        try:
            yield
        finally:
            sys.path[:] = before
