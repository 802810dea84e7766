"""The form's fields, which are flags of the parser, and the command that they make."""

import functools
import json
import shlex
from argparse import Action
from collections.abc import Mapping
from typing import Any

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.parsing import read_command
from megatron_ext.errors import UsageError

# By section, the dests that have a field.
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
    args = recipe_command(recipe).args
    shown: dict[str, str | bool] = {}
    for dest in FIELDS:
        value = getattr(args, dest)
        if action_of(dest).nargs == 0:
            shown[dest] = bool(value)
        else:
            shown[dest] = (
                shlex.join(value)
                if isinstance(value, list)
                else str("" if value is None else value)
            )
    return shown


def words_of(recipe: str, values: Mapping[str, Any], sharding: str, extra: str) -> list[str]:
    """Only what differs from the recipe becomes a flag."""
    command, shown, words = recipe_command(recipe), defaults(recipe), [f"--config={recipe}"]
    if sharding == "zero0" and any(map(command.changed, _SHARDED_BY_RECIPE)):
        # No flag turns these off again, so the recipe is written out without them.
        kept = (s for d, s in command.settings.items() if d not in ("config", *_SHARDED_BY_RECIPE))
        words = [word for setting in kept for word in setting.words]
    for dest in FIELDS:
        action, value = action_of(dest), values[dest]
        flag, value = action.option_strings[0], value.strip() if isinstance(value, str) else value
        if not value or value == shown[dest]:
            continue
        if action.nargs == 0:
            words.append(flag)
        else:
            words += [f"{flag}={value}"] if action.nargs is None else [flag, *_split(value, flag)]
    return words + SHARDING[sharding].split() + extra_words(extra)


def _split(text: str, field: str) -> list[str]:
    try:
        return shlex.split(text.replace("\\\n", " "))
    except ValueError as error:
        raise UsageError(f"{field}: {str(error).lower()}.") from error


def extra_words(text: str) -> list[str]:
    """Flags as they are typed, or a JSON object of them. Neither ever meets a shell."""
    if not text.lstrip().startswith("{"):
        return _split(text, "extra parameters")
    try:
        given = json.loads(text)
    except ValueError as error:
        raise UsageError(f"extra parameters: not JSON ({error}).") from error
    command, words = recipe_command("tiny"), []
    for name, value in given.items():
        flag = "--" + name.lstrip("-").replace("_", "-")
        if isinstance(value, bool):
            named = command.setting_for(name.replace("-", "_"), value)
            words += named.words if named else [flag] * value
        elif isinstance(value, list):
            words += [flag, *map(str, value)]
        elif isinstance(value, dict):
            raise UsageError(f"extra parameters: {name} must be a value or a list.")
        elif value is not None:
            words.append(f"{flag}={value}")
    return words
