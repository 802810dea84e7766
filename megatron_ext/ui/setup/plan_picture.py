"""A plan as a picture: each stage's memory against the limit, and the layouts that would fit."""

import shlex
from collections.abc import Iterator
from typing import Any

from megatron_ext.arguments.settings import split_words
from megatron_ext.preflight.planning.text import alike_stages, in_units, rough
from megatron_ext.ui.markup import Html, joined, tag
from megatron_ext.ui.setup.verdict import Verdict
from megatron_ext.ui.texts import Translator

_PARTS = ("weights", "gradients", "optimizer", "activations")
_LAYOUT_COLUMNS = {
    "tensor": "--tensor-model-parallel-size",
    "pipeline": "--pipeline-model-parallel-size",
    "context": "--context-parallel-size",
    "expert": "--expert-model-parallel-size",
    "micro_batch": "--micro-batch-size",
}
# The plan's own notes. Its others are the check's, or are about the flags that stand in for data.
_ABOUT_THE_PLAN = " planned "


def verdict_line(verdict: Verdict, say: Translator) -> str:
    assert verdict.plan and verdict.memory
    sizes = {
        "peak": in_units(verdict.memory["peak"]),
        "limit": in_units(verdict.plan["usable_bytes"]),
    }
    return say("plan.fits" if verdict.fits else "plan.does_not_fit", **sizes)


def show(verdict: Verdict, is_searching: bool, say: Translator) -> Html:
    parts: list[Html] = []
    plan, memory = verdict.plan, verdict.memory
    if plan and memory:
        state = "finished" if verdict.fits else "failed"
        parts.append(tag(f"p.fit.{state}", verdict_line(verdict, say)))
        parts.append(_bars(memory, plan["usable_bytes"], say))
        parts.append(tag("p.facts", " · ".join(_facts(verdict, plan, say))))
    if is_searching:
        parts.append(tag("p.facts", say("plan.searching")))
    elif verdict.layouts is not None:
        parts += [tag("h3", say("plan.layouts")), _layout_table(verdict.layouts, say)]
    if plan:
        notes = [say.message(each) for each in plan["notices"] if _ABOUT_THE_PLAN in each]
        notes += [*_other_kernels(verdict, plan, say), say("plan.limit_note"), say("plan.checked")]
        parts.append(tag("ul.notes", *(tag("li", note) for note in notes)))
    return joined(parts) or tag("p.empty", say("plan.none"))


def _bars(memory: dict[str, Any], limit: int, say: Translator) -> Html:
    """One for each run of pipeline stages that are alike."""
    scale = max(limit, memory["peak"])
    limit_line = tag("span.limit", style=f"left: {limit / scale:.2%}")
    stages = memory["stages"]
    cells = []
    for name, stage in alike_stages(stages):
        segments = [
            tag(
                f"span.part.{part}",
                style=f"width: {stage[part] / scale:.2%}",
                title=f"{say(f'plan.{part}')}: {in_units(stage[part])}",
            )
            for part in _PARTS
        ]
        cells.append(tag("span.stage", say("plan.stage", name=name, layers=stage["layers"])))
        cells.append(tag("span.bar", *segments, limit_line))
        cells.append(
            tag("span.total" + ".failed" * (stage["total"] > limit), in_units(stage["total"]))
        )
    fullest = max(stages, key=lambda stage: stage["total"])
    legend = [
        tag("li", tag(f"span.swatch.{part}"), f"{say(f'plan.{part}')} {in_units(fullest[part])}")
        for part in _PARTS
    ]
    legend.append(tag("li", tag("span.swatch.limit"), f"{say('plan.limit')} {in_units(limit)}"))
    return joined([tag("div.bars", *cells), tag("ul.legend", *legend)])


def _facts(verdict: Verdict, plan: dict[str, Any], say: Translator) -> Iterator[str]:
    for key in ("parameters", "active_parameters", "trained_parameters"):
        if key == "parameters" or plan[key] != plan["parameters"]:
            yield say(f"plan.{key}", count=plan[key])
    yield say("plan.checkpoint", size=in_units(plan["checkpoint_bytes"]["total"]))
    if not verdict.folder:  # The cost model is of a cluster's GPUs, not of this machine.
        time = plan["time"]
        yield say("plan.step_time", seconds=rough(time["seconds_per_step"]))
        if time["gpu_hours"] is not None:
            yield say("plan.gpu_hours", hours=rough(time["gpu_hours"]))


def _other_kernels(verdict: Verdict, plan: dict[str, Any], say: Translator) -> Iterator[str]:
    for kernels, memory in plan["memory"].items():
        if kernels != plan["kernels"] and not verdict.folder:
            yield say("plan.other_kernels", kernels=kernels, peak=in_units(memory["peak"]))


def _layout_table(layouts: list[dict[str, Any]], say: Translator) -> Html:
    if not layouts:
        return tag("p.empty", say("plan.no_layouts"))
    names = [*_LAYOUT_COLUMNS, "recompute", "memory", "seconds"]
    rows = [tag("tr", *(tag("th", say(f"plan.{name}")) for name in names), tag("th"))]
    for number, layout in enumerate(layouts):
        values = {each.flag: each.values for each in split_words(shlex.split(layout["flags"]))}
        cells = [values.get(flag, ["1"])[0] for flag in _LAYOUT_COLUMNS.values()]
        cells.append(say("plan.yes" if "--recompute-granularity" in values else "plan.no"))
        cells += [in_units(layout["peak"]), f"{layout['seconds_per_step']:.3g}"]
        cells.append(tag("button", say("plan.apply")))
        row = (tag("td", cell) for cell in cells)
        rows.append(tag("tr", *row, data_choice=number, title=layout["flags"]))
    return tag("table.layouts", *rows)
