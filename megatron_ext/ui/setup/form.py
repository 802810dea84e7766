"""From a filled-in form to a command's words."""

import json
import os
import re
import shlex
from collections.abc import Iterator
from typing import Any

from megatron_ext.arguments.options import flag_of
from megatron_ext.arguments.parsing import read_command
from megatron_ext.arguments.settings import TYPED, Setting, split_words
from megatron_ext.arguments.yaml.merging import CONFIG_FLAGS
from megatron_ext.data.blends import is_weight
from megatron_ext.errors import Problem, UsageError
from megatron_ext.toolkit.defaults import set_defaults
from megatron_ext.ui.setup.bash import UNKNOWN
from megatron_ext.ui.setup.fields import FIELDS, SHARDING, Field, Form, Kind, action_of, parsed

USUAL_RANK = "8"
_SHARDED_BY_RECIPE = ["use_distributed_optimizer", "overlap_param_gather"]
_MEMORY = re.compile(r"(\d+(?:\.\d+)?) *(?:([GM])(?:i?B)?)?", re.IGNORECASE)
_NUMBERS: dict[str, Any] = {"int": (int, "whole_number"), "float": (float, "number")}
_LONGEST_NAME = 60


def typed(form: Form, name: str) -> Any:
    """A field's value. It is empty if the field does not count now."""
    field, value = FIELDS[name], form[name]
    if not field.applies(form):
        return type(value)()
    return value.strip() if isinstance(value, str) else value


def typing_mistakes(form: Form) -> dict[str, str]:
    """What is wrong at a glance. By field: a key of the texts' `[problems]`."""
    mistakes = {name: _mistake(field, typed(form, name)) for name, field in FIELDS.items()}
    return {name: mistake for name, mistake in mistakes.items() if mistake}


def _mistake(field: Field, value: Any) -> str | None:
    if not value or not isinstance(value, str):
        return None
    if UNKNOWN.search(value):
        return "variable"
    if field.name == "gpu_memory":
        return None if gigabytes(value) else "memory"
    if field.name == "name":
        is_a_folders = value.isprintable() and not re.search(r"^\.|[/?#%]", value)
        return None if is_a_folders and len(value) <= _LONGEST_NAME else "name"
    type_name = getattr(action_of(field.name).type, "__name__", "") if field.is_flag else ""
    convert, mistake = _NUMBERS.get(type_name, (str, None))
    try:
        convert(value)
    except ValueError:
        return mistake
    return None


def gigabytes(text: str) -> float | None:
    """Of `80`, `80 GB`, or `81559MiB` as nvidia-smi prints it."""
    found = _MEMORY.fullmatch(text)
    if not found:
        return None
    return float(found[1]) / (1024 if found[2] in ("M", "m") else 1)


def words_of(form: Form, notices: list[str] | None = None) -> list[str]:
    """Each problem that is raised names its field, as its dest."""
    extra, unset = extra_parameters(form)
    words = [*_choice_words(form), *_field_words(form), *SHARDING[form["sharding"]].split()]
    words += map(os.path.expanduser, extra)
    if form["source"] == "checkpoint" and form["task"] in ("pretrain", "sft"):
        words += _tuning_defaults(words, form, [] if notices is None else notices)
    unset += [_dest_of(name, "leave_out") for name in form["leave_out"].replace(",", " ").split()]
    if form["sharding"] == "zero0":
        unset += _SHARDED_BY_RECIPE
    return _without(words, unset)


def _choice_words(form: Form) -> Iterator[str]:
    source, task = form["source"], form["task"]
    model = {"hf_model": "hf_model", "checkpoint": "pretrained_checkpoint"}.get(source)
    if model and not typed(form, model):
        raise UsageError(Problem("name the model to start from.", model))
    if source == "recipe":
        yield f"--config={form['recipe']}"
        is_null = parsed(f"--config={form['recipe']}").args.tokenizer_type == "NullTokenizer"
        if is_null and typed(form, "tokenizer_model") and not form["tokenizer_type"]:
            yield "--tokenizer-type=HuggingFaceTokenizer"  # That one would not read a model.
    if source == "checkpoint":
        yield "--use-checkpoint-args"
    if task != "pretrain":
        yield "--sft" if task == "sft" else f"--task={task}"
    if form["lora"] and not typed(form, "lora_rank"):
        yield f"--lora-rank={USUAL_RANK}"


def _field_words(form: Form) -> Iterator[str]:
    for name, field in FIELDS.items():
        value = typed(form, name)
        if not (field.is_flag and value):
            continue
        if field.kind is Kind.SWITCH:
            yield field.flag
        elif field.kind is Kind.TICKS:
            yield from [field.flag, *value]
        elif field.kind is Kind.PATHS:
            yield from [field.flag, *paths_in(value)]
        else:  # With =, a value that starts with a dash stays a value.
            yield f"{field.flag}={_path(value) if field.kind is Kind.PATH else value}"


def paths_in(text: str) -> list[str]:
    """One for each line. If several lines all start with a number, those are a blend's weights."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    pairs = [line.split(maxsplit=1) for line in lines]
    is_blend = all(len(pair) == 2 and is_weight(pair[0]) for pair in pairs)
    if is_blend and len(lines) > 1 and not any(map(os.path.exists, lines)):
        return [word for weight, path in pairs for word in (weight, _path(path))]
    return [_path(line) for line in lines]


def _path(text: str) -> str:
    """As it is copied from a shell or a file manager: in quotes, or with ~ for the home folder."""
    is_quoted = len(text) > 2 and text[0] == text[-1] and text[0] in "'\""
    path = os.path.expanduser(text[1:-1] if is_quoted else text)
    return f"./{path}" if path.startswith("-") else path


def _tuning_defaults(words: list[str], form: Form, notices: list[str]) -> list[str]:
    """A checkpoint brings its model, and no schedule. The other tasks have their own defaults."""
    command = read_command(words)
    validates = command.args.split or command.args.valid_data_path
    defaults = {
        "micro_batch_size": 1,
        "lr": 2e-4 if form["lora"] else 2e-5,
        "lr_decay_style": "cosine",
        "train_epochs": 1,
        "split": "100,0,0",
        "eval_iters": 10 if validates else 0,
        "eval_interval": 100 if validates else None,
        "log_interval": 1,
    }
    missing = [dest for dest in defaults if not command.given(dest)]
    set_defaults(command, defaults, "the page")
    notices += [each for each in command.notices if each.startswith("the page")]
    return command.words_for(missing)


def config_flags(words: list[str]) -> list[Setting]:
    return [each for each in split_words(words) if each.flag.replace("_", "-") in CONFIG_FLAGS]


def _without(words: list[str], unset: list[str]) -> list[str]:
    """No flag takes a setting back, so config files that have one of `unset` are written out."""
    configs = config_flags(words)
    if not (unset and configs):
        return words
    command = read_command(words)
    inherited = {dest: each for dest, each in command.settings.items() if each.source != TYPED}
    if command.problems or not inherited.keys() & set(unset):  # The check will report those.
        return words
    kept = [each for dest, each in inherited.items() if dest not in unset]
    kept += [each for each in split_words(words) if each not in configs]
    return [word for setting in kept for word in setting.words]


def extra_parameters(form: Form) -> tuple[list[str], list[str]]:
    """The words of typed flags or of a JSON object, and the dests that false or null unsets."""
    text = form["extra"].strip()
    is_json = text.startswith("{")
    try:
        # Split as a shell would, so that flags that are pasted with their backslashes work.
        given: Any = json.loads(text) if is_json else shlex.split(text.replace("\\\n", " "))
    except ValueError as error:
        reason = f"not JSON ({error})" if is_json else str(error).lower()
        raise UsageError(Problem(f"{reason}.", "extra")) from error
    if is_json:
        return _json_words(given)
    if given and not given[0].startswith("-"):  # It would be read as one more data path.
        raise UsageError(Problem(f"{given[0]} belongs to no flag. Flags start with --.", "extra"))
    return given, []


def _json_words(given: dict[str, Any]) -> tuple[list[str], list[str]]:
    words: list[str] = []
    unset: list[str] = []
    for name, value in given.items():
        dest = name.lstrip("-").replace("-", "_")
        flag = flag_of(dest)
        switch = parsed().setting_for(dest, value) if isinstance(value, bool) else None
        if switch:
            words += switch.words
        elif value is True:
            words.append(flag)
        elif value is False or value is None:
            unset.append(_dest_of(name, "extra"))
        elif isinstance(value, list):
            words += [flag, *map(str, value)]
        elif isinstance(value, dict):
            raise UsageError(Problem(f"{name} must be a value or a list.", "extra"))
        else:
            words.append(f"{flag}={value}")
    return words, unset


def _dest_of(name: str, field: str) -> str:
    """`name` is a flag, with or without its dashes, or a dest."""
    command = parsed()
    bare = name.lstrip("-").replace("-", "_")
    action = command.parser._option_string_actions.get(flag_of(bare)) or command.actions.get(bare)
    if action is None:
        raise UsageError(Problem(f"unknown flag {flag_of(bare)}.", field))
    return action.dest
