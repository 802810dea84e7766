"""The page's form: which flags have a field, what each shows, and the command that they make.

A field's type, choices, help and default all come from the parser, so the form cannot drift from
the command line.
"""

import functools
import json
import shlex
from argparse import Action
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.parsing import read_command
from megatron_ext.arguments.settings import TYPED
from megatron_ext.arguments.yaml.files import read_layers, recipe_names
from megatron_ext.errors import UsageError

# The dests that have a field, by section.
SECTIONS = {
    "data": "data_path tokenizer_type tokenizer_model split sft pretrained_checkpoint",
    "layout": """
        world_size device tensor_model_parallel_size pipeline_model_parallel_size
        context_parallel_size expert_model_parallel_size micro_batch_size global_batch_size
    """,
    "advanced": """
        optimizer lr weight_decay log_interval lr_decay_style lr_warmup_fraction train_iters
        truncation_strategy eval_micro_batch_size clip_grad predict_with_generate
    """,
}
FIELDS = [dest for dests in SECTIONS.values() for dest in dests.split()]

_FSDP = "--use-megatron-fsdp --data-parallel-sharding-strategy "
_OFFLOAD = " --optimizer-cpu-offload --use-precision-aware-optimizer"
AS_IN_RECIPE = "recipe"
# The flags behind each of DeepSpeed's names for a way of sharding.
SHARDING = {
    AS_IN_RECIPE: "",
    "zero0": "",
    "zero1": "--use-distributed-optimizer",
    "zero2": _FSDP + "optim_grads",
    "zero3": _FSDP + "optim_grads_params",
    "zero1_offload": "--use-distributed-optimizer" + _OFFLOAD,
    "zero2_offload": _FSDP + "optim_grads" + _OFFLOAD,
    "zero3_offload": _FSDP + "optim_grads_params" + _OFFLOAD,
}
_SHARDED_BY_RECIPE = ("use_distributed_optimizer", "overlap_param_gather")


@functools.cache
def recipe_command(recipe: str) -> Command:
    return read_command([f"--config={recipe}"])


def action_of(dest: str) -> Action:
    return recipe_command("tiny").actions[dest]


def defaults(recipe: str) -> dict[str, str | bool]:
    """What each field shows: the recipe's value, or else the parser's."""
    command = recipe_command(recipe)
    shown = {dest: _as_shown(dest, getattr(command.args, dest)) for dest in FIELDS}
    if not command.given("world_size"):
        shown["world_size"] = ""  # The smallest that the layout allows, which need not be 1.
    return shown


def _as_shown(dest: str, value: Any) -> str | bool:
    if action_of(dest).nargs == 0:
        return bool(value)
    if isinstance(value, list):
        return shlex.join(value)
    return "" if value is None else str(value)


def words_of(recipe: str, values: Mapping[str, Any], sharding: str, extra: str) -> list[str]:
    """The command line of a filled-in form. Only what differs from the recipe becomes a flag."""
    shown = defaults(recipe)
    extra_words, unset = _extra_parameters(extra)
    if sharding == "zero0":
        unset += _SHARDED_BY_RECIPE
    words = []
    for dest in FIELDS:
        value = values[dest]
        if isinstance(value, str):
            value = value.strip()
        if shown[dest] is True and not value:
            unset.append(dest)
        if value and value != shown[dest]:
            words += _field_words(action_of(dest), value)
    words += SHARDING[sharding].split() + extra_words
    return _recipe_words(recipe, words, unset) + words


def _field_words(action: Action, value: Any) -> list[str]:
    flag = action.option_strings[0]
    if action.nargs == 0:
        return [flag]
    if action.nargs is None:
        return [f"{flag}={value}"]  # With =, a value that starts with a dash stays a value.
    return [flag, *_split(value, flag)]


def _recipe_words(recipe: str, typed: list[str], unset: list[str]) -> list[str]:
    """No flag takes a setting back, so a recipe that has one of `unset` is written out."""
    named = [f"--config={recipe}"]
    if any(map(recipe_command(recipe).given, unset)):
        with suppress(SystemExit):  # --help, which the check refuses.
            settings = read_command(named + typed).settings  # Less those that `typed` displaces.
            kept = (s for dest, s in settings.items() if s.source != TYPED and dest not in unset)
            return [word for setting in kept for word in setting.words]
    return named


def _split(text: str, field: str) -> list[str]:
    """Split as a shell would, so that a command pasted with its backslashes works."""
    try:
        return shlex.split(text.replace("\\\n", " "))
    except ValueError as error:
        raise UsageError(f"{field}: {str(error).lower()}.") from error


def _extra_parameters(text: str) -> tuple[list[str], list[str]]:
    """The words of typed flags or of a JSON object, and the dests that false or null unsets."""
    if not text.lstrip().startswith("{"):
        return _split(text, "extra parameters"), []
    try:
        given = json.loads(text)
    except ValueError as error:
        raise UsageError(f"extra parameters: not JSON ({error}).") from error
    command = recipe_command("tiny")
    words: list[str] = []
    unset: list[str] = []
    for name, value in given.items():
        flag = "--" + name.lstrip("-").replace("_", "-")
        dest = flag[2:].replace("-", "_")
        switch = command.setting_for(dest, value) if isinstance(value, bool) else None
        if switch:
            words += switch.words
        elif value is True:
            words.append(flag)
        elif value is False or value is None:
            action = command.parser._option_string_actions.get(flag) or command.actions.get(dest)
            if action is None:
                raise UsageError(f"extra parameters: unknown flag {flag}.")
            unset.append(action.dest)
        elif isinstance(value, list):
            words += [flag, *map(str, value)]
        elif isinstance(value, dict):
            raise UsageError(f"extra parameters: {name} must be a value or a list.")
        else:
            words.append(f"{flag}={value}")
    return words, unset


def recipes() -> list[str]:
    """Those that the form can complete: it has no fields for the options of other tasks."""
    names = recipe_names()
    return [name for name in names if not _names_a_task(name)]


def _names_a_task(recipe: str) -> bool:
    return any(entry.path == ("task",) for layer in read_layers(recipe) for entry in layer)
