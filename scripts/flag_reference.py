"""Print docs/flags.md: our own flags from their dataclasses, and what became of older ones."""

from argparse import Action, ArgumentParser
from collections.abc import Iterator
from typing import Any

from megatron_ext.compat.imports import import_megatron

HEADING = """\
# Flags

The flags that megatron_ext adds to Megatron's. `--help all` lists both. This page is generated:
`python scripts/flag_reference.py > docs/flags.md`."""


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|").replace("%%", "%")


def _row(action: Action) -> str:
    choices = " " + "|".join(action.choices) if action.choices else ""
    has_default = action.nargs != 0 and action.default not in (None, "", [])
    words = action.default if isinstance(action.default, list) else [action.default]
    default = f"`{' '.join(map(str, words))}`" if has_default else ""
    flag = _cell(action.option_strings[0] + choices)
    return (
        f"| `{flag}` | {'required' if action.required else default} | {_cell(action.help or '')} |"
    )


def _table(title: str, *groups: Any, use: object = None) -> Iterator[str]:
    from megatron_ext.arguments.parser import add_options

    parser = ArgumentParser(add_help=False)
    for group in groups:
        others = [dest for dest, facts in group.facts().items() if use and use not in facts.uses]
        add_options(parser, title, group, others)
    return _rows(title, parser._actions)


def _rows(title: str, actions: list[Action]) -> Iterator[str]:
    yield f"\n## {title}\n\n| Flag | Default | Meaning |\n| --- | --- | --- |"
    yield from map(_row, actions)


def _older_flags() -> Iterator[str]:
    from megatron_ext.arguments.legacy.flags import MIGRATIONS

    by_outcome: dict[tuple[str, str], list[str]] = {}
    for key, migration in MIGRATIONS.items():
        flag, equals, value = key.partition("=")
        suffix = {"": " (no value)", "*": " VALUE"}.get(value, f" {value}") if equals else ""
        by_outcome.setdefault((migration.kind, migration.text), []).append(f"`{flag}{suffix}`")
    yield "\n## Older flags\n\n| Flags | Now | |\n| --- | --- | --- |"
    for (kind, text), flags in by_outcome.items():
        outcome = f"`{text.removesuffix(' {}')}`" if kind == "renamed" else text
        yield f"| {', '.join(flags)} | {kind} | {_cell(outcome)} |"


def _groups_of_alignment() -> dict[Any, list[str]]:
    """Each with the tasks that take it."""
    from megatron_ext.feature import registered_features
    from megatron_ext.features.alignment.task import Alignment

    tasks: dict[Any, list[str]] = {}
    for feature in registered_features():
        if issubclass(feature, Alignment):
            for group in feature.own_options:
                tasks.setdefault(group, []).append(feature.task_name)
    return tasks


def page() -> str:
    import_megatron()
    from megatron_ext.arguments.options import Use
    from megatron_ext.arguments.parser import build_parser
    from megatron_ext.arguments.run_options import EXTRA_CHOICES, OPTION_GROUPS
    from megatron_ext.cli.plot import PlotOptions
    from megatron_ext.cli.ui import UIOptions
    from megatron_ext.convert import options as convert_options
    from megatron_ext.feature import registered_features
    from megatron_ext.features.ptuning.options import ClassifyOptions, PTuneOptions, TableOptions
    from megatron_ext.features.quantization import options as quantize_options
    from megatron_ext.features.retro.store import options as retro_options
    from megatron_ext.features.serving.options import ChatOptions, ServeOptions
    from megatron_ext.inference import options as inference_options
    from megatron_ext.preflight.check import CheckOptions
    from megatron_ext.preflight.planning.plan import PlanOptions
    from megatron_ext.preflight.rehearse import RehearseOptions
    from megatron_ext.preflight.script.options import ScriptOptions
    from megatron_ext.preprocess import options as data_options

    lines = [HEADING]
    for name, group in OPTION_GROUPS.items():
        lines += _table(f"Training: {name}", group)
    lines += _rows("Training: task", [build_parser()._option_string_actions["--task"]])
    for feature in registered_features():
        if feature.options:
            lines += _table(f"Training: {feature.name}", feature.options, use=Use.TRAIN)
    features = [feature.options for feature in registered_features() if feature.options]
    lines.append("\n## Training: more choices\n\n| Flag | Choices | Meaning |\n| --- | --- | --- |")
    for dest, (choices, meaning) in EXTRA_CHOICES.items():
        listed = ", ".join(f"`{choice}`" for choice in choices)
        lines.append(f"| `--{dest.replace('_', '-')}` | {listed} | {meaning} |")
    lines += _table("check", CheckOptions)
    lines += _table("plan", PlanOptions)
    lines += _table("rehearse", RehearseOptions)
    lines += _table("check, plan and rehearse", ScriptOptions)
    lines += _table("ui", UIOptions)
    lines += _table("preprocess and train-tokenizer", data_options.InputOptions)
    lines += _table("preprocess", data_options.PreprocessOptions)
    lines += _table("train-tokenizer", data_options.TokenizerTrainingOptions)
    lines += _table("import-hf", convert_options.ImportOptions)
    lines += _table("export-hf", convert_options.ExportOptions)
    lines += _table("export-hf: features", *features, use=Use.EXPORT)
    lines += _table("import-hf and export-hf", convert_options.VerifyOptions)
    lines += _table("evaluate", inference_options.EvaluateOptions)
    lines += _table("evaluate: features", *features, use=Use.EVALUATE)
    lines += _table("generate", inference_options.PromptOptions, inference_options.DecodingOptions)
    lines += _table("generate: further models", inference_options.EnsembleOptions)
    lines += _table("evaluate and generate: features", *features, use=Use.INFERENCE)
    lines += _table("quantize", quantize_options.SchemeOptions, quantize_options.ResultOptions)
    lines += _table("quantize: calibration", quantize_options.CalibrationOptions)
    lines += _table("serve", ServeOptions)
    lines += _table("chat", ChatOptions)
    for group, tasks in _groups_of_alignment().items():
        lines += _table(f"--task {', '.join(tasks)}: {group.__doc__.rstrip('.')}", group)
    lines += _table("ptune", PTuneOptions)
    lines += _table("classify", ClassifyOptions)
    lines += _table("ptune and classify", TableOptions)
    lines += _table("plot", PlotOptions)
    lines += _table("retro build", retro_options.ProjectOptions, retro_options.IndexOptions)
    return "\n".join([*lines, *_older_flags()])


if __name__ == "__main__":
    print(page())
