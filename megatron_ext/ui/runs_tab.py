"""The Runs tab: each run's state and progress, and the chosen one's curves and log."""

import datetime
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from megatron_ext.arguments.settings import split_words
from megatron_ext.errors import UsageError
from megatron_ext.ui import curves
from megatron_ext.ui.drawing import QUIETLY, Labels, Look, Values, keep_drawn, panel
from megatron_ext.ui.markup import Html, joined, note_list, tag
from megatron_ext.ui.run_status import Status, status_of
from megatron_ext.ui.runs import Run, find_runs
from megatron_ext.ui.texts import Translator, asset

_POLL_SECONDS = 2
_FIRST_METRIC = "loss"


class RunsTab:
    def __init__(self, root: Path, labels: Labels) -> None:
        self.root = root
        self.chosen = gr.State("")
        """A run's name."""
        with gr.Row():
            with gr.Column(scale=1, min_width=280):
                self.list = panel("run-list")
            with gr.Column(scale=3, visible=False) as self.details:
                with gr.Row(elem_id="run-head"):
                    self.status = panel("run-status", scale=1)
                    small = {"scale": 0, "min_width": 110, "size": "md"}
                    self.stop = labels.make(gr.Button, "runs.stop", variant="stop", **small)
                    self.resume = labels.make(gr.Button, "runs.resume", variant="primary", **small)
                    self.try_it = labels.make(gr.Button, "runs.try", **small)
                self.notes = panel("run-notes", max_height=110)
                with gr.Row(elem_classes="plain"):
                    # The choices change while the page is open, so Gradio must not hold us to them.
                    free = {"allow_custom_value": True, "interactive": True}
                    first = {"choices": [_FIRST_METRIC], "value": _FIRST_METRIC}
                    self.metric = labels.make(gr.Dropdown, "runs.metric", **first, **free)
                    self.others = labels.make(
                        gr.Dropdown, "runs.compare", multiselect=True, scale=2, **free
                    )
                self.plot = panel("plot")
                self.log = panel("log", html_template="", js_on_load=asset("log.js"))

    def connect(self, language: gr.Radio, opened: Any, left: list[Any]) -> None:
        """`opened` and `left` are the events of this tab and of the others. Only it polls."""
        self.language = language
        self.list.click(self._choose, outputs=self.chosen, **QUIETLY)
        acted = gr.State(0.0)  # Its changes redraw the tab at once, without waiting for a poll.
        self.stop.click(partial(self._act, Run.stop), self.chosen, acted, **QUIETLY)
        self.resume.click(partial(self._act, Run.resume), self.chosen, acted, **QUIETLY)
        timer = gr.Timer(_POLL_SECONDS, active=False)
        opened(lambda: gr.Timer(active=True), outputs=timer, **QUIETLY)
        gr.on(left, lambda: gr.Timer(active=False), outputs=timer, **QUIETLY)
        polls = [opened, timer.tick]
        gr.on(polls, self._keep_a_run_chosen, self.chosen, self.chosen, queue=False, **QUIETLY)
        inputs = [self.chosen, self.metric, self.others, language]
        triggers = [*polls, acted.change, *(each.change for each in inputs)]
        outputs = [self.list, self.details, self.status, self.stop, self.resume, self.try_it]
        outputs += [self.notes, self.metric, self.others, self.plot, self.log]
        keep_drawn(self._draw, triggers, inputs, outputs)

    def _keep_a_run_chosen(self, name: str) -> Any:
        """The buttons act on the run that is shown, even once a newer one has been started."""
        runs = find_runs(self.root)
        return gr.skip() if name in runs else next(iter(runs), "")

    def _choose(self, click: gr.EventData) -> str:
        return click.choice

    def _act(self, action: Callable[[Run], None], name: str) -> float:
        run = find_runs(self.root).get(name)
        try:
            if run:
                action(run)
        except (UsageError, OSError) as error:
            raise gr.Error(joined([error]), print_exception=False) from error
        return time.monotonic()

    def _draw(self, values: Values) -> Look:
        say = Translator(values[self.language])
        runs = find_runs(self.root)
        if not runs:
            empty = tag("p.empty", say("runs.none"))
            return {self.list: {"value": empty}, self.details: {"visible": False}}
        name = values[self.chosen] if values[self.chosen] in runs else next(iter(runs))
        statuses = {each: status_of(run) for each, run in runs.items()}
        status = statuses[name]
        others = [each for each in values[self.others] or [] if each in runs and each != name]
        compared = [runs[each] for each in (name, *others)]
        names = dict.fromkeys(each for run in compared for each in curves.metrics_of(run))
        metric = values[self.metric] or _FIRST_METRIC
        plot = curves.plot(curves.curves_of(compared, metric), _metric_name(metric, say), say)
        entries = (_entry(each, statuses[each], each == name, say) for each in runs)
        return {
            self.list: {"value": joined(entries)},
            self.details: {"visible": True},
            self.status: {"value": _summary(name, status, say)},
            self.notes: {"value": note_list(runs[name].notes(), say)},
            self.stop: {"visible": status.is_going},
            self.resume: {"visible": status.can_continue},
            self.try_it: {"visible": status.saved_step is not None and _writes_text(runs[name])},
            self.metric: {"choices": list(names or [_FIRST_METRIC])},
            self.others: {"choices": [each for each in runs if each != name]},
            self.plot: {"value": plot},
            self.log: {"value": {"run": name, "text": runs[name].log(), "held": say("runs.held")}},
        }


def _writes_text(run: Run) -> bool:
    tasks = [each.values for each in split_words(run.record().flags) if each.flag == "--task"]
    return not {("reward",), ("ptune",)} & set(tasks)


def _metric_name(metric: str, say: Translator) -> str:
    key = f"metrics.{metric.replace('.', '_')}"
    return say(key) if say.has(key) else metric


def _badge(status: Status, say: Translator) -> Html:
    return tag(f"span.badge.{status.state}", say(f"states.{status.state}"))


def _progress(status: Status, say: Translator) -> str:
    if not status.steps:
        return ""
    return say("runs.progress", step=status.step, steps=status.steps)


def _entry(name: str, status: Status, is_chosen: bool, say: Translator) -> Html:
    share = min(1, status.step / status.steps) if status.steps else 0
    return tag(
        "button.run",
        tag("span.name", name),
        _badge(status, say),
        tag("span.track", tag(f"span.{status.state}", style=f"width: {share:.1%}")),
        tag("span.count", _progress(status, say)),
        data_choice=name,
        aria_current="true" if is_chosen else None,
    )


def _summary(name: str, status: Status, say: Translator) -> Html:
    facts = [_progress(status, say)]
    if status.seconds_left is not None:
        facts.append(say("runs.left", time=datetime.timedelta(seconds=round(status.seconds_left))))
    if status.saved_step is not None:
        facts.append(say("runs.saved", step=status.saved_step))
    elif status.can_continue:
        facts.append(say("runs.unsaved"))
    parts = [tag("h2", name, _badge(status, say)), tag("p.facts", " · ".join(filter(None, facts)))]
    if status.state == "stopping":
        parts.append(tag("p.reason", say("runs.stopping")))
    if status.reason:
        reason = say(f"reasons.{status.reason}", detail=say.message(status.detail))
        parts.append(tag(f"p.reason.{status.state}", reason))
    return joined(parts)
