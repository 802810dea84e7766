"""`--help`, `--help all` and `--help WORD`. A run has over a thousand flags, and few are common."""

import copy
import difflib
import functools
import re
import shutil
from argparse import SUPPRESS, Action, ArgumentParser, HelpFormatter
from collections.abc import Sequence
from typing import NoReturn

from megatron_ext.arguments.run_options import EXTRA_CHOICES
from megatron_ext.errors import UsageError
from megatron_ext.feature import registered_features

Sections = dict[str | None, list[Action]]

_COMMON = {
    "configuration": "config device verbose world-size rank dist-url",
    "model": """
        num-layers hidden-size ffn-hidden-size num-attention-heads num-query-groups seq-length
        max-position-embeddings position-embedding-type normalization swiglu disable-bias-linear
        untie-embeddings-and-output-weights num-experts mtp-num-layers
    """,
    "data": "data-path split mock-data tokenizer-type tokenizer-model vocab-size",
    "training": """
        micro-batch-size global-batch-size train-iters train-epochs optimizer lr min-lr
        lr-decay-style lr-warmup-iters weight-decay clip-grad bf16 fp8-format seed
    """,
    "layout and memory": """
        tensor-model-parallel-size pipeline-model-parallel-size context-parallel-size
        expert-model-parallel-size sequence-parallel use-distributed-optimizer
        recompute-granularity transformer-impl
    """,
    "checkpoints": "save save-interval load auto-resume pretrained-checkpoint use-checkpoint-args",
    "logging": "log-interval eval-interval eval-iters tensorboard-dir wandb-project",
}
_MORE = (
    "These are the common flags, of {count:,}. --help WORD shows those about WORD, as in "
    "--help moe, and --help all shows every one."
)


def show_help(parser: ArgumentParser, words: Sequence[str]) -> NoReturn:
    is_a_runs = bool(getattr(parser, "own_defaults", None))
    if list(words) == ["all"] or not (words or is_a_runs):
        parser.print_help()
    elif words:
        _view(parser, _about(parser, words)).print_help()
    else:
        view = _view(parser, _common(parser))
        view.description = parser.description
        view.epilog = f"{parser.epilog or ''} {_MORE.format(count=len(parser._actions))}"
        view.print_help()
    raise SystemExit(0)


def _view(parser: ArgumentParser, sections: Sections) -> ArgumentParser:
    """The same parser, with only these flags in its help."""
    view = copy.copy(parser)
    view.description = None
    width = max(80, shutil.get_terminal_size((110, 0)).columns - 2)
    view.formatter_class = functools.partial(HelpFormatter, max_help_position=40, width=width)
    view._action_groups = []
    for title, actions in sections.items():
        view.add_argument_group(title)._group_actions = actions
    return view


def _common(parser: ArgumentParser) -> Sections:
    flags = parser._option_string_actions
    sections: Sections = {}
    for title, names in _COMMON.items():
        sections[title] = [_brief(flags[f"--{n}"]) for n in names.split() if f"--{n}" in flags]
    switches = {"megatron_ext_task", *(feature.switch for feature in registered_features())}
    sections["features"] = [_brief(each) for each in parser._actions if each.dest in switches]
    # What a sub-command, a task or a user's script adds is shown in full, and last, so in sight.
    of_any_run = set(getattr(parser, "own_defaults", {}))
    for feature in registered_features():
        for options in getattr(feature, "own_options", ()):
            of_any_run -= options.facts().keys()
    for group in parser._action_groups:
        added = [each for each in group._group_actions if each.dest not in of_any_run]
        sections.setdefault(group.title, []).extend(added)
    return sections


def _brief(action: Action) -> Action:
    """With one spelling, and the first sentence of its help."""
    action = copy.copy(action)
    action.option_strings = action.option_strings[:1]
    if action.help and action.help != SUPPRESS and action.dest not in ("device", *EXTRA_CHOICES):
        text = " ".join(action.help.split())
        action.help = re.split(r"(?<=[a-z)]{2}\.) (?=[A-Z(])", text)[0]
    if not action.choices and not action.metavar:
        action.metavar = "N" if action.type in (int, float) else action.dest.split("_")[-1].upper()
    return action


def _about(parser: ArgumentParser, words: Sequence[str]) -> Sections:
    """The flags that have each word in their name, or else in their heading or their help."""
    wanted = [word.lower().replace("_", "-").strip("-") for word in words]
    named: list[Action] = []
    related: list[Action] = []
    for group in parser._action_groups:
        for action in group._group_actions:
            names = " ".join(action.option_strings or [action.dest])
            title = (group.title or "").removeprefix("megatron_ext")
            if action.help == SUPPRESS:
                continue
            if _has_all(names, wanted):
                named.append(action)
            elif _has_all(f"{names} {title} {action.help or ''}", wanted):
                related.append(action)
    if not named and not related:
        known = {part for flag in parser._option_string_actions for part in flag.split("-")}
        close = difflib.get_close_matches(wanted[0], known - {wanted[0]}, n=1)
        hint = f"Did you mean {close[0]}?" if close else "--help all lists every flag."
        raise UsageError(f"no flag is about {' '.join(words)}. {hint}")
    subject = " ".join(wanted).replace("%", "%%")
    return {f"flags named {subject}": named, f"flags that mention {subject}": related}


def _has_all(text: str, words: list[str]) -> bool:
    """At the start of a word, so that `ema` does not find `remat`."""
    text = text.lower().replace("_", "-")
    return all(re.search(rf"(?<![a-z]){re.escape(word)}", text) for word in words)
