"""The Set up tab: the form on the left, and on the right what a check says about it."""

import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gradio as gr

from megatron_ext.errors import UsageError
from megatron_ext.ui import runs
from megatron_ext.ui.drawing import QUIETLY, Labels, Look, Values, keep_drawn, panel
from megatron_ext.ui.markup import Html, joined, note_list, tag
from megatron_ext.ui.setup import filling, findings, plan_picture, preview, scripts
from megatron_ext.ui.setup.checker import Checker
from megatron_ext.ui.setup.fields import SECTIONS, Form
from megatron_ext.ui.setup.findings import Marks
from megatron_ext.ui.setup.form import typed, typing_mistakes
from megatron_ext.ui.setup.host import Host
from megatron_ext.ui.setup.inputs import Inputs
from megatron_ext.ui.setup.pasting import training_call
from megatron_ext.ui.setup.verdict import Verdict
from megatron_ext.ui.texts import Translator

_FOLDED = ("layout", "output", "advanced")
_COPIES = ("command", "config", "slurm")


@dataclass
class Check:
    """The latest one, with the form as it was then."""

    form: Form
    verdict: Verdict | None = None
    """`None` while it runs."""
    is_searching: bool = False
    has_started: bool = False


class SetUpTab:
    def __init__(self, root: Path, labels: Labels) -> None:
        self.root = root
        self.checker = Checker()
        self.host = Host.detect()
        self.inputs = Inputs(labels)
        self.check = gr.State(None)
        self.started = gr.State("")
        """The name of the run that was started last."""
        self.sections: dict[str, gr.Accordion] = {}
        with gr.Row(elem_id="set-up"):
            with gr.Column(scale=11, min_width=480):
                self._form(labels)
            with gr.Column(scale=10, min_width=480, elem_id="results"):
                self._results(labels)

    def _form(self, labels: Labels) -> None:
        with labels.make(gr.Accordion, "sections.paste", open=False, elem_classes="plain"):
            self.pasted = labels.make(gr.Textbox, "form.paste", lines=4, max_lines=14)
            self.paste_result = panel("paste-result")
            self.fill = labels.make(gr.Button, "form.fill", size="md")
        for section in (each for each in SECTIONS if each != "target"):
            key, is_open = f"sections.{section}", section not in _FOLDED
            with labels.make(gr.Accordion, key, open=is_open) as self.sections[section]:
                self.inputs.add_section(section)
        self.reset = labels.make(gr.Button, "form.reset", size="sm")

    def _results(self, labels: Labels) -> None:
        self.inputs.add_section("target")
        with gr.Row():
            self.check_button = labels.make(gr.Button, "form.check", size="md")
            self.start_button = labels.make(gr.Button, "form.start", variant="primary", size="md")
        self.findings = panel("findings")
        with gr.Tabs(visible=False) as self.details:
            with labels.make(gr.Tab, "form.plan"):
                self.plan = panel("plan")
            with labels.make(gr.Tab, "form.preview"):
                self.preview = panel("preview")
            self.copies = {}
            for name in _COPIES:
                with labels.make(gr.Tab, f"form.{name}"):
                    style = {"elem_id": name, "elem_classes": "fixed", "buttons": ["copy"]}
                    sizes = {"lines": 4, "max_lines": 18, "autoscroll": False}
                    self.copies[name] = labels.make(
                        gr.Textbox, f"form.{name}", interactive=False, **style, **sizes
                    )

    def connect(self, language: gr.Radio, load: Any) -> None:
        self.language = language
        fields = list(self.inputs.by_name.values())
        form = set(fields)
        sections = list(self.sections.values())
        self.inputs.keep_in_the_browser(load, self.reset.click)

        def checking(trigger: Any) -> None:
            outputs = [self.check, *sections]
            trigger(self._check, form, outputs, trigger_mode="always_last", **QUIETLY)

        checking(self.check_button.click)
        self.start_button.click(self._start, form, [self.check, self.started, *sections], **QUIETLY)
        applying = self.plan.click(self._apply, form | {self.check}, fields, **QUIETLY)
        checking(applying.then)
        pasting = [*fields, self.paste_result]
        self.fill.click(self._fill, form | {self.pasted, language}, pasting, **QUIETLY)
        gr.on([self.reset.click, language.input], None, outputs=self.paste_result, js='() => ""')

        inputs = [*fields, self.check, language]
        outputs = [*self.inputs.components, *self.copies.values(), self.start_button]
        outputs += [self.findings, self.details, self.plan, self.preview]
        keep_drawn(self._draw, [load, *(each.change for each in inputs)], inputs, outputs)

    def _draw(self, values: Values) -> Look:
        say = Translator(values[self.language])
        form, check = self.inputs.read(values), values[self.check]
        marks: Marks = [
            (name, say(f"problems.{key}")) for name, key in typing_mistakes(form).items()
        ]
        is_current = check is not None and check.form == form and not marks
        verdict = check.verdict if is_current else None
        look: Look = {
            self.start_button: {"visible": form["target"] == "here"},
            self.details: {"visible": verdict is not None},
        }
        copies = [say("form.no_copy")] * len(_COPIES)
        if verdict:
            marks = findings.marks_of(verdict, form, say)
            summary = findings.show(verdict, marks, say)
            look[self.plan] = {"value": plan_picture.show(verdict, check.is_searching, say)}
            rows = preview.show(verdict.rows, verdict.values.get("seq_length"), say)
            look[self.preview] = {"value": rows}
        else:
            summary = _without_verdict(marks, check, is_current, say)
        if verdict and check.has_started:  # Its folder is taken, so its command is used up.
            started = tag("p.verdict", say("findings.started", name=Path(verdict.folder).name))
            summary = joined([started, note_list(verdict.notices, say)])
        elif verdict and not verdict.errors:
            # A command for this machine may say --device cpu, which no cluster should be sent.
            slurm = say("form.no_slurm") if verdict.folder else scripts.slurm_script(verdict)
            copies = [scripts.command_line(verdict), verdict.config, slurm]
        look[self.findings] = {"value": summary}
        look |= {self.copies[n]: {"value": text} for n, text in zip(_COPIES, copies, strict=True)}
        settled = {"name": self._name(form)} | (verdict.values if verdict else {})
        return look | self.inputs.look(form, marks, settled, say)

    def _name(self, form: Form) -> str:
        """A run's name, which by default says what it trains."""
        model = typed(form, "recipe") or typed(form, "hf_model") or "model"
        model = "".join(filter(_suits_a_name, os.path.basename(model.rstrip("/"))))[:40]
        return typed(form, "name") or f"{form['task']}-{model}"

    def _with_runs(self, form: Form) -> Form:
        """Where a field wants a checkpoint, a run's name will do."""
        found = dict(form)
        for name in ("pretrained_checkpoint", "reward_model"):
            lines = (line.strip() for line in form[name].splitlines())
            found[name] = "\n".join(runs.model_path(self.root, line) for line in lines)
        return found

    def _judge(self, form: Form) -> Verdict:
        is_here = form["target"] == "here"
        folder = runs.unused_folder(self.root, self._name(form)) if is_here else None
        try:
            verdict = self.checker.call("judge", self._with_runs(form), self.host, folder)
        except UsageError as error:
            verdict = Verdict(list(error.problems))
        if "plugin" in form["extra"]:  # What a plugin registers would stay for later checks.
            self.checker.restart()
        return verdict

    def _checked(self, form: Form) -> Iterator[Values]:
        """The steps of a check, each as the page should show it."""
        if mistakes := typing_mistakes(form):
            yield {self.check: None} | self._unfolding(set(mistakes))
            return
        yield {self.check: Check(form)}
        verdict = self._judge(form)
        marked = {name for name, _ in findings.marks_of(verdict, form, Translator())}
        yield {self.check: Check(form, verdict)} | self._unfolding(marked)

    def _unfolding(self, marked: set[Any]) -> Values:
        return {
            accordion: gr.Accordion(open=True)
            for section, accordion in self.sections.items()
            if any(field.name in marked for field in SECTIONS[section])
        }

    def _check(self, values: Values) -> Iterator[Values]:
        form = self.inputs.read(values)
        for step in self._checked(form):
            yield step
        verdict = step[self.check] and step[self.check].verdict
        if verdict and verdict.plan_words and (form["target"] == "cluster" or not verdict.fits):
            yield {self.check: Check(form, verdict, is_searching=True)}
            yield {self.check: Check(form, self._with_layouts(verdict))}

    def _with_layouts(self, verdict: Verdict) -> Verdict:
        try:
            layouts = self.checker.call("search_layouts", verdict)
        except UsageError as error:
            if verdict.errors:  # It would only repeat them.
                return verdict
            return dataclasses.replace(verdict, notices=[*verdict.notices, *error.problems])
        return dataclasses.replace(verdict, layouts=layouts)

    def _start(self, values: Values) -> Iterator[Values]:
        form = self.inputs.read(values) | {"target": "here"}
        for step in self._checked(form):
            yield step
        verdict = step[self.check] and step[self.check].verdict
        if not (verdict and verdict.is_ok):
            return
        folder = Path(verdict.folder)
        try:
            runs.start_run(folder, verdict.words, verdict.processes, verdict.save, verdict.steps)
        except OSError as error:
            yield {
                self.check: Check(form, Verdict([f"cannot start in {folder}: {error.strerror}."]))
            }
        else:
            yield {self.check: Check(form, verdict, has_started=True), self.started: folder.name}

    def _apply(self, values: Values, click: gr.EventData) -> Any:
        form, check = self.inputs.read(values), values[self.check]
        if check is None or check.form != form or not (check.verdict and check.verdict.layouts):
            return gr.skip()
        layout = check.verdict.layouts[int(click.choice)]
        changed = filling.with_layout(form, layout["flags"], layout["remove"])
        return self.inputs.filled({n: v for n, v in changed.items() if v != form[n]}) or gr.skip()

    def _fill(self, values: Values) -> Values:
        say = Translator(values[self.language])
        try:
            call = training_call(values[self.pasted] or "")
        except UsageError as error:
            problem = tag("p.problem", say.message(error.problems[0]), role="alert")
            return {self.paste_result: problem}
        form = filling.with_call(self.inputs.read(values), call)
        size = form["world_size"]
        if size.isdecimal() and int(size) > self.host.most_processes(on_cpu=not self.host.gpus):
            form["target"] = "cluster"
        report = tag("p.facts", say("form.filled", count=len(form["extra"].splitlines())))
        if call.left_out:
            warning = say("form.left_out", lines="; ".join(call.left_out))
            report = joined([report, tag("p.reason.pending", warning)])
        return self.inputs.filled(form) | {self.paste_result: report}


def _suits_a_name(character: str) -> bool:
    return character.isalnum() or character in "-_."


def _without_verdict(marks: Marks, check: Check | None, is_current: bool, say: Translator) -> Html:
    if marks:
        return findings.error_list(marks, say)
    if check is None:
        return tag("p.empty", say("findings.unchecked"))
    return tag("p.verdict.pending", say("findings.checking" if is_current else "findings.stale"))
