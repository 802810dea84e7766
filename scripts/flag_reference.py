"""Print docs/flags.md: our own flags from their dataclasses, and the fate of each older flag."""

from argparse import Action, ArgumentParser
from collections.abc import Iterator

from megatron_ext.compat.imports import import_megatron

HEADING = """\
# Flags

The flags that megatron_ext adds to Megatron's. `--help` lists both. This page is generated:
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


def _table(title: str, *groups: type) -> Iterator[str]:
    from megatron.training.argument_utils import ArgumentGroupFactory

    parser = ArgumentParser(add_help=False)
    for group in groups:
        ArgumentGroupFactory(group).build_group(parser, title)
    yield f"\n## {title}\n\n| flag | default | meaning |\n| --- | --- | --- |"
    yield from map(_row, parser._actions)


def _older_flags() -> Iterator[str]:
    from megatron_ext.arguments.legacy.flags import FATES

    by_fate: dict[tuple[str, str], list[str]] = {}
    for key, fate in FATES.items():
        flag, equals, value = key.partition("=")
        suffix = {"": " (no value)", "*": " VALUE"}.get(value, f" {value}") if equals else ""
        by_fate.setdefault((fate.kind, fate.text), []).append(f"`{flag}{suffix}`")
    yield "\n## Older flags\n\n| flags | fate | |\n| --- | --- | --- |"
    for (kind, text), flags in by_fate.items():
        outcome = f"`{text.removesuffix(' {}')}`" if kind == "renamed" else text
        yield f"| {', '.join(flags)} | {kind} | {_cell(outcome)} |"


def page() -> str:
    import_megatron()
    from megatron_ext.arguments import groups
    from megatron_ext.arguments.run_options import PlotOptions
    from megatron_ext.arguments.tuning_options import ClassifyOptions, PTuneOptions, TableOptions
    from megatron_ext.cli.ui import UIOptions
    from megatron_ext.convert import options as convert_options
    from megatron_ext.features.retro.store import options as retro_options
    from megatron_ext.inference import options as inference_options
    from megatron_ext.preflight.check import CheckOptions
    from megatron_ext.preflight.planning.plan import PlanOptions
    from megatron_ext.preflight.rehearse import RehearseOptions
    from megatron_ext.preprocess import options as data_options

    lines = [HEADING]
    for name, group in groups.OPTION_GROUPS.items():
        lines += _table(f"Training: {name}", group)
    lines.append("\n## Training: more choices\n\n| flag | choices | meaning |\n| --- | --- | --- |")
    for dest, (choices, meaning) in groups.EXTRA_CHOICES.items():
        listed = ", ".join(f"`{choice}`" for choice in choices)
        lines.append(f"| `--{dest.replace('_', '-')}` | {listed} | {meaning} |")
    lines += _table("check", CheckOptions)
    lines += _table("plan", PlanOptions)
    lines += _table("rehearse", RehearseOptions)
    lines += _table("ui", UIOptions)
    lines += _table("preprocess and train-tokenizer", data_options.InputOptions)
    lines += _table("preprocess", data_options.PreprocessOptions)
    lines += _table("train-tokenizer", data_options.TokenizerTrainingOptions)
    lines += _table("import-hf", convert_options.ImportOptions)
    lines += _table("export-hf", convert_options.ExportOptions)
    lines += _table("import-hf and export-hf", convert_options.VerifyOptions)
    lines += _table("evaluate", inference_options.EvaluateOptions)
    lines += _table("generate", inference_options.PromptOptions, inference_options.DecodingOptions)
    lines += _table("evaluate and generate", inference_options.NeighborOptions)
    lines += _table("ptune", PTuneOptions)
    lines += _table("classify", ClassifyOptions)
    lines += _table("ptune and classify", TableOptions)
    lines += _table("plot", PlotOptions)
    lines += _table("retro build", retro_options.ProjectOptions, retro_options.IndexOptions)
    return "\n".join([*lines, *_older_flags()])


if __name__ == "__main__":
    print(page())
