"""From a command's words to a filled-in form: a pasted command, or a layout that was clicked."""

import dataclasses
import itertools
import os
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megatron_ext.arguments.settings import Setting, split_words
from megatron_ext.data.blends import is_weight
from megatron_ext.ui.runs import CHECKPOINTS, page_flags
from megatron_ext.ui.setup.fields import FIELDS, TASKS, Field, Form, Kind, empty_form, parsed
from megatron_ext.ui.setup.form import config_flags, extra_parameters, paths_in
from megatron_ext.ui.setup.pasting import Call

_OF_THE_PAGE = ("target", "name", "gpu_memory", "skip_files")


def with_call(form: Form, call: Call) -> Form:
    """The form of a pasted command. Only the right column's fields are kept."""
    settings = _without_the_pages_own([_with_dashes(each) for each in split_words(call.flags)])
    filled = empty_form() | {name: form[name] for name in _OF_THE_PAGE}
    filled["world_size"] = call.world_size
    return _with_settings(filled, _take_choices(filled, settings))


def with_layout(form: Form, flags: str, removed: list[str]) -> Form:
    """`flags` and `removed` are those of one of `plan`'s layouts."""
    new = split_words(shlex.split(flags))
    replaced = {_dest(flag) for flag in [*removed, *(each.flag for each in new)]}
    words, unset = extra_parameters(form)
    kept = [each for each in split_words(words) if _dest(each.flag) not in replaced]
    filled = form | {name: FIELDS[name].first for name in replaced & FIELDS.keys()}
    # What a config file sets has to be taken back. The user's own files are not read here.
    recipe = parsed(f"--config={form['recipe']}") if form["source"] == "recipe" else parsed()
    in_files = [d for d in [*unset, *map(_dest, removed)] if recipe.given(d) or config_flags(words)]
    left_out = [*form["leave_out"].split(), *map(recipe.flag, in_files)]
    filled["leave_out"] = " ".join(dict.fromkeys(left_out))
    return _with_settings(filled, kept + new)


def _without_the_pages_own(settings: list[Setting]) -> list[Setting]:
    """A command that was copied from the page names the folder of the run that it was made for."""
    for metrics in (each for each in settings if each.flag == "--metrics-file" and each.values):
        folder = Path(metrics.values[0]).parent
        own = split_words(page_flags(folder))
        if all(each in settings for each in own):
            own.append(Setting("--save", (str(folder / CHECKPOINTS),)))
            return [each for each in settings if each not in own]
    return settings


def _take_choices(form: Form, settings: list[Setting]) -> list[Setting]:
    """Set the fields that decide which others are shown. Returns the settings that are left."""
    last = {each.flag: each for each in settings}
    taken = []

    def value(flag: str) -> str:
        return " ".join(last[flag].values) if flag in last else ""

    configs = [each for each in settings if each.flag == "--config"]
    if "--hf-model" in last:
        form["source"] = "hf_model"
    elif {"--pretrained-checkpoint", "--use-checkpoint-args"} <= last.keys() and not configs:
        form["source"] = "checkpoint"
        taken.append("--use-checkpoint-args")
    elif len(configs) == 1 and value("--config") in FIELDS["recipe"].choices:
        form["recipe"] = value("--config")
        taken.append("--config")
    else:
        form["source"] = "flags"
    if value("--task") in TASKS:
        form["task"] = value("--task")
        taken.append("--task")
    elif "--sft" in last:
        form["task"] = "sft"
        taken.append("--sft")
    form["lora"] = "--lora-rank" in last
    # These belong to check and plan, whose commands can be pasted too.
    if "--skip-files" in last:
        form |= {"skip_files": True, "target": "cluster"}
    form["gpu_memory"] = value("--gpu-memory-gb") or form["gpu_memory"]
    taken += ["--skip-files", "--gpu-memory-gb", "--search"]
    return [each for each in settings if each.flag not in taken]


def _with_settings(form: Form, settings: Iterable[Setting]) -> Form:
    """Each setting goes into its field. Those that have none become the extra parameters."""
    fields = {f.flag: f for f in FIELDS.values() if f.is_flag and f.applies(form)}
    filled = dict(form)
    lines: list[Setting] = []
    for setting in settings:
        field = fields.get(setting.flag)
        value = _as_value(field, setting.values) if field else None
        if field:  # As on a command line, the last one wins.
            lines = [each for each in lines if each.flag != setting.flag]
            filled[field.name] = field.first if value is None else value
        if value is None:
            lines.append(setting)
    texts = (shlex.join(each.words if each.flag else each.values) for each in lines)
    return filled | {"extra": "\n".join(texts)}


def _as_value(field: Field, values: tuple[str, ...]) -> Any:
    """`None` if the field cannot hold just these words."""
    if field.kind is Kind.SWITCH:
        return None if values else True
    if not values or not all(values) or (field.choices and not set(values) <= set(field.choices)):
        return None
    if field.kind is Kind.TICKS:
        return list(values)
    if field.kind is not Kind.PATHS:
        return values[0] if len(values) == 1 else None
    is_blend = len(values) > 2 and all(map(is_weight, values[::2]))
    text = "\n".join(" ".join(line) for line in itertools.batched(values, 2 if is_blend else 1))
    return text if paths_in(text) == [*map(os.path.expanduser, values)] else None


def _with_dashes(setting: Setting) -> Setting:
    dashed = setting.flag.replace("_", "-")
    is_known = dashed in parsed().parser._option_string_actions
    return dataclasses.replace(setting, flag=dashed) if is_known else setting


def _dest(flag: str) -> str:
    action = parsed().parser._option_string_actions.get(flag.partition("=")[0].replace("_", "-"))
    return action.dest if action else flag
