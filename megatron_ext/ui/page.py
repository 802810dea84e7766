"""The page: its components, and what each event does. Users' text is only ever shown as text."""

import html
import re
import textwrap
from pathlib import Path
from typing import Any

import gradio as gr
import pandas as pd

from megatron_ext.arguments.parsing import read_command
from megatron_ext.arguments.yaml.files import recipe_names
from megatron_ext.compat import devices
from megatron_ext.errors import UsageError
from megatron_ext.ui import form, runs
from megatron_ext.ui.preview import Preview, Previewer
from megatron_ext.ui.texts import LANGUAGES, say

_FIRST_RECIPE = "tiny"
_SECONDS_BETWEEN_LOOKS = 2
_MOST_POINTS = 2000
_FOLLOW_THE_LOG = "() => document.querySelector('#log textarea')?.scrollBy(0, 1e9)"


class Page:
    def __init__(self, root: Path, previewer: Previewer) -> None:
        self.root, self.previewer = root, previewer
        self.worded: dict[Any, str] = {}
        """The components that change with the language, and their keys in `TEXTS`."""
        self.fields: dict[str, Any] = {}
        with gr.Blocks(
            title="megatron_ext", analytics_enabled=False, fill_width=True
        ) as self.blocks:
            with gr.Row():
                gr.Markdown("# megatron_ext")
                self.language = gr.Radio(
                    LANGUAGES, value=LANGUAGES[0], container=False, scale=0, min_width=220
                )
            with gr.Tabs() as self.tabs:
                with self._add(gr.Tab, "set_up", id="set_up"), gr.Row():
                    with gr.Column():
                        self._form()
                    with gr.Column():
                        self._preview()
                with self._add(gr.Tab, "runs", id="runs"):
                    self._runs()
                with self._add(gr.Tab, "try", id="try"):
                    self._prompting()
            self._connect()

    def _add(self, kind: Any, key: str, **options: Any) -> Any:
        component = kind(**{_wording(kind): say(key)}, **options)
        self.worded[component] = key
        return component

    def _output(self, key: str, lines: int, **options: Any) -> Any:
        style = {"elem_id": key, "elem_classes": "fixed", "buttons": ["copy"], "interactive": False}
        return self._add(gr.Textbox, key, lines=lines, **style, **{"max_lines": 30} | options)

    def _form(self) -> None:
        recipes = [name for name in recipe_names() if not name.startswith("ptune")]
        self.recipe = self._add(gr.Dropdown, "recipe", choices=recipes, value=_FIRST_RECIPE)
        for section, dests in form.SECTIONS.items():
            with self._add(gr.Accordion, section, open=section != "advanced"):
                with gr.Row():
                    self.fields |= {dest: self._field(dest) for dest in dests.split()}
                if section == "advanced":
                    presets = {"choices": list(form.SHARDING), "value": form.AS_IN_RECIPE}
                    self.sharding = self._add(gr.Dropdown, "sharding", **presets)
                    self.extra = self._add(gr.Textbox, "extra", lines=2)

    def _field(self, dest: str) -> Any:
        action, value = form.action_of(dest), form.defaults(_FIRST_RECIPE)[dest]
        sentence = re.split(r"(?<=[a-z]{2}\.)\s", " ".join((action.help or "").split()))[0]
        shown = html.escape(textwrap.shorten(sentence, 70, placeholder="..."))
        options = {
            "value": value,
            "info": f"`{action.option_strings[0]}` {shown}",
            "min_width": 210,
        }
        options["elem_classes"] = "field"
        if action.nargs == 0:
            return self._add(gr.Checkbox, dest, **options)
        if action.choices:
            return self._add(gr.Dropdown, dest, choices=["", *action.choices], **options)
        return self._add(gr.Textbox, dest, max_lines=1, **options)

    def _preview(self) -> None:
        with gr.Row():
            self.gpu_memory = self._add(gr.Textbox, "gpu_memory", value="80", max_lines=1)
            self.skip_files = self._add(gr.Checkbox, "skip_files")
        with gr.Row():
            self.check = self._add(gr.Button, "check")
            self.start = self._add(gr.Button, "start", variant="primary")
        self.previews = [self._output("findings", 2), self._output("plan", 6, autoscroll=False)]
        with gr.Tabs():
            for key in ("command", "config", "slurm"):
                with self._add(gr.Tab, key):
                    self.previews.append(self._output(key, 4))

    def _runs(self) -> None:
        with gr.Row(equal_height=True):
            self.run = self._add(gr.Dropdown, "run", allow_custom_value=True, interactive=True)
            self.state = self._add(gr.Textbox, "state", interactive=False, elem_id="state")
            self.stop = self._add(gr.Button, "stop", variant="stop", scale=0)
        with gr.Row():
            axes = {"x": "step", "y": "loss", "color": "split", "color_title": ""}
            self.loss = self._add(gr.LinePlot, "loss", **axes, elem_id="loss")
            self.log = self._output("log", 24, max_lines=24)

    def _prompting(self) -> None:
        with gr.Row():
            self.checkpoint = self._add(gr.Textbox, "checkpoint", max_lines=1, scale=4)
            self.new_tokens = self._add(gr.Textbox, "new_tokens", value="32", max_lines=1)
        self.prompt = self._add(gr.Textbox, "prompt", lines=3)
        self.generate = self._add(gr.Button, "generate", variant="primary")
        self.continuation = self._output("continuation", 6)

    def _connect(self) -> None:
        fields, watched = list(self.fields.values()), [self.state, self.loss, self.log]
        given = {self.recipe, self.sharding, self.extra, self.language, *fields}
        self.language.change(self._reword, self.language, list(self.worded))
        self.recipe.change(lambda name: list(form.defaults(name).values()), self.recipe, fields)
        self.check.click(self._check, given | {self.gpu_memory, self.skip_files}, self.previews)
        self.start.click(self._start, given, [self.previews[0], self.run, self.tabs])
        self.stop.click(self._stop, self.run)
        self.blocks.load(self._run_choices, outputs=self.run)
        self.run.change(self._checkpoint_of, self.run, self.checkpoint)
        looks = [gr.Timer(_SECONDS_BETWEEN_LOOKS).tick, self.run.change]
        gr.on(looks, self._watch, [self.run, self.language], watched, show_progress="hidden")
        self.log.change(None, js=_FOLLOW_THE_LOG)
        asked = [self.checkpoint, self.prompt, self.new_tokens]
        self.generate.click(runs.continuation, asked, self.continuation)

    def _reword(self, language: str) -> list[Any]:
        worded = self.worded.items()
        changes: list[Any] = [{_wording(type(each)): say(key, language)} for each, key in worded]
        return [gr.update(**change) for change in changes]

    def _words(self, given: dict[Any, Any]) -> list[str]:
        values = {dest: given[field] for dest, field in self.fields.items()}
        return form.words_of(
            given[self.recipe], values, given[self.sharding], given[self.extra] or ""
        )

    def _check(self, given: dict[Any, Any]) -> list[str]:
        try:
            found = self.previewer(
                self._words(given), given[self.skip_files], given[self.gpu_memory]
            )
        except UsageError as error:
            found = Preview(list(error.problems), [])
        findings = _findings(found, given[self.language])
        return [findings, found.plan, found.command, found.config, found.slurm]

    def _start(self, given: dict[Any, Any]) -> list[Any]:
        try:
            words = self._words(given)
            here = [] if devices.gpu_count() else ["--device=cpu"]
            found = self.previewer(here + words, False, None)
        except UsageError as error:
            found = Preview(list(error.problems), [])
        found.errors += runs.too_many(found.processes)
        findings = _findings(found, given[self.language])
        if found.errors:
            return [findings, gr.skip(), gr.skip()]
        run = runs.start_run(
            self.root, here + words, found.processes, read_command(words).args.save
        )
        return [findings, self._run_choices(run.folder.name), gr.Tabs(selected="runs")]

    def _run_choices(self, chosen: str | None = None) -> Any:
        names = list(runs.find_runs(self.root))
        return gr.update(choices=names, value=chosen or next(iter(names), None))

    def _stop(self, name: str) -> None:
        if run := runs.find_runs(self.root).get(name):
            run.stop()

    def _checkpoint_of(self, name: str) -> Any:
        run = runs.find_runs(self.root).get(name)
        return run.checkpoints if run else gr.skip()

    def _watch(self, name: str, language: str) -> Any:
        if not (run := runs.find_runs(self.root).get(name)):
            return gr.skip()
        points = run.losses()
        frame = pd.DataFrame(
            points[:: 1 + len(points) // _MOST_POINTS], columns=["step", "loss", "split"]
        )
        return say(run.state, language), frame if points else None, run.log()


def _wording(kind: Any) -> str:
    return "value" if kind is gr.Button else "label"


def _findings(found: Preview, language: str) -> str:
    lines = [f"error: {error}" for error in found.errors] or [say("no_errors", language)]
    return "\n".join(lines + [f"note: {notice}" for notice in found.notices])
