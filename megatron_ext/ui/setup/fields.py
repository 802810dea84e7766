"""The form's fields, and when each is shown.

A flag's type, choices, English help and default come from the parser, so the form cannot drift
from the command line. A field holds only what the user has typed. An empty one means the default.
"""

import functools
from argparse import Action
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.parsing import read_command
from megatron_ext.arguments.yaml.files import read_layers, recipe_names

Form = dict[str, Any]
"""Each field's value, by its name."""

TASKS = ("pretrain", "sft", "dpo", "reward", "grpo", "ppo")
SOURCES = ("recipe", "hf_model", "checkpoint", "flags")
TARGETS = ("here", "cluster")

_FSDP = "--use-megatron-fsdp --data-parallel-sharding-strategy "
_OFFLOAD = " --optimizer-cpu-offload --use-precision-aware-optimizer"
# The flags behind each of DeepSpeed's names for a way of sharding.
SHARDING = {
    "": "",
    "zero0": "",
    "zero1": "--use-distributed-optimizer",
    "zero2": _FSDP + "optim_grads",
    "zero3": _FSDP + "optim_grads_params",
    "zero1_offload": "--use-distributed-optimizer" + _OFFLOAD,
    "zero2_offload": _FSDP + "optim_grads" + _OFFLOAD,
    "zero3_offload": _FSDP + "optim_grads_params" + _OFFLOAD,
}


class Kind(Enum):
    TEXT = auto()
    PATH = auto()
    PATHS = auto()
    """One on each line, so that none needs quotes."""
    LINES = auto()
    SWITCH = auto()
    MENU = auto()
    RADIO = auto()
    TICKS = auto()


@dataclass(frozen=True)
class Field:
    name: str
    """A flag's dest, unless the field is the page's own."""
    kind: Kind
    when: dict[str, tuple[Any, ...]]
    """It counts only while each of these other fields has one of these values."""
    is_flag: bool
    choices: tuple[str, ...] = ()
    first: Any = ""

    def applies(self, form: Form) -> bool:
        return all(form[name] in values for name, values in self.when.items())

    @property
    def flag(self) -> str:
        return action_of(self.name).option_strings[0]


@functools.cache
def parsed(*words: str) -> Command:
    return read_command(words)


@functools.cache
def action_of(dest: str) -> Action:
    """Some flags exist only under their task."""
    parsers = (parsed(f"--task={task}").actions for task in TASKS)
    return next(actions[dest] for actions in parsers if dest in actions)


def recipes() -> list[str]:
    """Those that the form can complete: it has no fields for a task that a recipe names."""

    def names_a_task(recipe: str) -> bool:
        return any(entry.path == ("task",) for layer in read_layers(recipe) for entry in layer)

    return [name for name in recipe_names() if not names_a_task(name)]


def _flags(dests: str, kind: Kind | None = None, **when: tuple[Any, ...]) -> list[Field]:
    """Without a `kind`, the flag's declaration decides it."""
    fields = []
    for dest in dests.split():
        action = action_of(dest)
        choices = tuple(action.choices or ())
        if action.nargs == 0:
            fields.append(Field(dest, Kind.SWITCH, when, True, first=False))
        elif choices and action.nargs == "+":
            fields.append(Field(dest, Kind.TICKS, when, True, choices, first=[]))
        elif choices:
            fields.append(Field(dest, Kind.MENU, when, True, ("", *choices)))
        else:
            fields.append(Field(dest, kind or Kind.TEXT, when, True))
    return fields


def _own(name: str, kind: Kind, choices: Any = (), first: Any = "", **when: Any) -> Field:
    return Field(name, kind, when, False, tuple(choices), first)


_ONLINE = ("grpo", "ppo")
_FROM_SCRATCH = ("recipe", "flags")

SECTIONS = {
    "start": [
        _own("task", Kind.RADIO, TASKS, "pretrain"),
        _own("source", Kind.RADIO, SOURCES, "recipe"),
        _own("recipe", Kind.MENU, recipes(), "tiny", source=("recipe",)),
        *_flags("hf_model hf_revision", Kind.PATH, source=("hf_model",)),
        *_flags("pretrained_checkpoint", Kind.PATH, source=("checkpoint", *_FROM_SCRATCH)),
    ],
    "data": [
        *_flags("data_path", Kind.PATHS),
        *_flags("split seq_length"),
        *_flags("tokenizer_type tokenizer_model", Kind.PATH, source=_FROM_SCRATCH),
        *_flags("chat_template", Kind.PATH, task=TASKS[1:]),
    ],
    "training": [
        _own("lora", Kind.SWITCH, first=False),
        *_flags("lora_rank lora_alpha lora_dropout lora_targets", lora=(True,)),
        *_flags("lr train_epochs train_iters global_batch_size"),
        *_flags("dpo_beta dpo_loss", task=("dpo",)),
        *_flags("center_rewards_weight", task=("reward",)),
        *_flags("reward_model reward_function", Kind.PATHS, task=_ONLINE),
        *_flags("rollout_max_new_tokens", task=_ONLINE),
        *_flags("grpo_prompts_per_step grpo_group_size grpo_kl_beta", task=("grpo",)),
        *_flags("ppo_prompts_per_step ppo_kl_coefficient critic_lr", task=("ppo",)),
    ],
    "layout": [
        *_flags("world_size micro_batch_size"),
        *_flags("tensor_model_parallel_size pipeline_model_parallel_size"),
        *_flags("context_parallel_size expert_model_parallel_size device"),
    ],
    "output": [
        *_flags("eval_interval eval_iters save_interval"),
        *_flags("save export_hf", Kind.PATH),
    ],
    "advanced": [
        *_flags("optimizer weight_decay lr_decay_style lr_warmup_fraction"),
        *_flags("clip_grad log_interval eval_micro_batch_size"),
        _own("sharding", Kind.MENU, SHARDING),
        *_flags("truncation_strategy predict_with_generate", task=("sft",)),
        _own("extra", Kind.LINES),
        _own("leave_out", Kind.LINES),
    ],
    "target": [
        _own("target", Kind.RADIO, TARGETS, "here"),
        _own("name", Kind.TEXT, target=("here",)),
        _own("gpu_memory", Kind.TEXT),
        _own("skip_files", Kind.SWITCH, first=False, target=("cluster",)),
    ],
}
FIELDS = {field.name: field for fields in SECTIONS.values() for field in fields}


def empty_form() -> Form:
    return {name: field.first for name, field in FIELDS.items()}


def tidied(values: Any) -> Form:
    """A whole form, from what a browser has sent, which can be `None` for an empty field."""
    form = empty_form()
    for name, value in values.items() if isinstance(values, dict) else ():
        field = FIELDS.get(name)
        if field is None or type(value) is not type(field.first):
            continue
        chosen = value if field.kind is Kind.TICKS else [value]
        if not field.choices or all(each in field.choices for each in chosen):
            form[name] = value
    return form
