"""The web page: its Gradio components, and what each event does.

Its three tabs set a run up, watch runs, and try a prompt on a checkpoint. Users' text is only ever
shown as text, never as HTML or Markdown.
"""

import html
import re
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Any

import gradio as gr
import pandas as pd

from megatron_ext.arguments.parsing import read_command
from megatron_ext.compat import devices
from megatron_ext.errors import UsageError
from megatron_ext.ui import form, runs
from megatron_ext.ui.preview import Preview, Previewer
from megatron_ext.ui.texts import LANGUAGES, say

_FIRST_RECIPE = "tiny"
_POLL_SECONDS = 2
_MOST_POINTS = 2000
_FOLLOW_THE_LOG = "() => document.querySelector('#log textarea')?.scrollBy(0, 1e9)"


class Page:
    def __init__(self, root: Path, previewer: Previewer) -> None:
        self.root = root
        self.previewer = previewer
        self.translated: dict[Any, str] = {}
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
        """Make a component whose label follows the language."""
        component = kind(**{_text_property(kind): say(key)}, **options)
        self.translated[component] = key
        return component

    def _output(self, key: str, lines: int, **options: Any) -> Any:
        """Make a read-only text box with a button to copy it."""
        style = {"elem_id": key, "elem_classes": "fixed", "buttons": ["copy"], "interactive": False}
        options.setdefault("max_lines", 30)
        return self._add(gr.Textbox, key, lines=lines, **style, **options)

    def _form(self) -> None:
        recipes = form.recipes()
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
        """Make the checkbox, dropdown or text box of one flag."""
        action = form.action_of(dest)
        options = {
            "value": form.defaults(_FIRST_RECIPE)[dest],
            "info": f"`{action.option_strings[0]}` {_short_help(action.help or '')}",
            "min_width": 210,
            "elem_classes": "field",
        }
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
        """Tie each event to its handler, its inputs and its outputs."""
        self.language.change(self._translate, self.language, list(self.translated))

        fields = list(self.fields.values())
        given = {self.recipe, self.sharding, self.extra, self.language, *fields}
        self.recipe.change(lambda name: list(form.defaults(name).values()), self.recipe, fields)
        self.check.click(self._check, given | {self.gpu_memory, self.skip_files}, self.previews)
        self.start.click(self._start, given, [self.previews[0], self.run, self.tabs])

        self.stop.click(self._stop, self.run)
        self.blocks.load(self._run_choices, outputs=self.run)
        self.run.change(self._checkpoint_of, self.run, self.checkpoint)
        polls = [gr.Timer(_POLL_SECONDS).tick, self.run.change]
        watched = [self.state, self.loss, self.log]
        gr.on(polls, self._watch, [self.run, self.language], watched, show_progress="hidden")
        self.log.change(None, js=_FOLLOW_THE_LOG)

        request = [self.checkpoint, self.prompt, self.new_tokens]
        self.generate.click(runs.continuation, request, self.continuation)

    def _translate(self, language: str) -> list[Any]:
        updates = []
        for component, key in self.translated.items():
            change: dict[str, Any] = {_text_property(type(component)): say(key, language)}
            updates.append(gr.update(**change))
        return updates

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
            device = [] if devices.gpu_count() else ["--device=cpu"]
            found = self.previewer(device + words, False, None)
        except UsageError as error:
            found = Preview(list(error.problems), [])
        found.errors += runs.too_many(found.processes)
        findings = _findings(found, given[self.language])
        if found.errors:
            return [findings, gr.skip(), gr.skip()]
        save = read_command(words).args.save
        run = runs.start_run(self.root, device + words, found.processes, save)
        return [findings, self._run_choices(run.folder.name), gr.Tabs(selected="runs")]

    def _run_choices(self, chosen: str | None = None) -> Any:
        names = list(runs.find_runs(self.root))
        return gr.update(choices=names, value=chosen or next(iter(names), None))

    def _stop(self, name: str) -> None:
        run = runs.find_runs(self.root).get(name)
        if run:
            with suppress(UsageError):  # The run's state says what is wrong.
                run.stop()

    def _checkpoint_of(self, name: str) -> Any:
        run = runs.find_runs(self.root).get(name)
        if run:
            with suppress(UsageError):
                return run.checkpoints
        return gr.skip()

    def _watch(self, name: str, language: str) -> Any:
        """The chosen run's state, loss plot and log."""
        run = runs.find_runs(self.root).get(name)
        if not run:
            return gr.skip()
        try:
            state = say(run.state, language)
        except UsageError as error:
            state = str(error)
        points = run.losses()
        stride = 1 + len(points) // _MOST_POINTS
        frame = pd.DataFrame(points[::stride], columns=["step", "loss", "split"])
        return state, frame if points else None, run.log()


def _short_help(text: str) -> str:
    """The first sentence of a flag's help, cut to fit under its field."""
    sentence = re.split(r"(?<=[a-z]{2}\.)\s", " ".join(text.split()))[0]
    return html.escape(textwrap.shorten(sentence, 70, placeholder="..."))


def _text_property(kind: Any) -> str:
    return "value" if kind is gr.Button else "label"


def _findings(found: Preview, language: str) -> str:
    lines = [f"error: {error}" for error in found.errors] or [say("no_errors", language)]
    return "\n".join(lines + [f"note: {notice}" for notice in found.notices])
