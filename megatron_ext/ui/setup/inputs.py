"""The form's components: an input for each field, and under it the field's errors and its help."""

import json
import shlex
from typing import Any

import gradio as gr

from megatron_ext.ui.drawing import Labels, Look, Values, panel
from megatron_ext.ui.markup import Html, joined, tag
from megatron_ext.ui.setup.fields import (
    FIELDS,
    SECTIONS,
    Field,
    Form,
    Kind,
    action_of,
    parsed,
    tidied,
)
from megatron_ext.ui.setup.findings import Marks
from megatron_ext.ui.setup.form import USUAL_RANK
from megatron_ext.ui.texts import Translator, asset

_WIDE = (Kind.RADIO, Kind.LINES, Kind.TICKS)
_ALSO_WIDE = ("data_path", "lora")
_TYPED = (Kind.TEXT, Kind.PATH, Kind.PATHS)
# Those whose default does not depend on the model or the data, and so is known before a check.
_FIXED_DEFAULTS = (
    "lora_",
    "dpo_",
    "grpo_",
    "ppo_",
    "center_",
    "truncation_",
    "optimizer",
    "device",
)


class Inputs:
    def __init__(self, labels: Labels) -> None:
        self.labels = labels
        self.by_name: dict[str, Any] = {}
        self.cells: dict[str, gr.Column] = {}
        self.notes: dict[str, gr.HTML] = {}

    def add_section(self, section: str) -> None:
        with gr.Column(elem_classes="fields"):
            for field in SECTIONS[section]:
                self._add(field)

    def _add(self, field: Field) -> None:
        name = field.name
        is_wide = field.kind in _WIDE or name in _ALSO_WIDE
        classes = ["field", "wide"] if is_wide else ["field"]
        is_shown = _is_shown(field, tidied({}))
        cell = gr.Column(elem_id=f"field-{name}", elem_classes=classes, visible=is_shown)
        with cell as self.cells[name]:
            kind, settings = _component(field)
            self.by_name[name] = self.labels.make(
                kind, f"labels.{name}", value=field.first, interactive=True, **settings
            )
            self.notes[name] = panel(js_on_load=None)

    @property
    def components(self) -> list[Any]:
        return [*self.by_name.values(), *self.cells.values(), *self.notes.values()]

    def read(self, values: Values) -> Form:
        return tidied({name: values[each] for name, each in self.by_name.items()})

    def filled(self, form: Form) -> Values:
        return {self.by_name[name]: value for name, value in form.items()}

    def keep_in_the_browser(self, load: Any, reset: Any) -> None:
        """What was typed is still there after a reload.

        The browser does all this by itself. An answer from the server would come a moment later,
        and overwrite what has been typed since.
        """
        inputs = list(self.by_name.values())
        fields = [[name, FIELDS[name].first, FIELDS[name].choices] for name in self.by_name]
        form = f"({asset('form.js')})({json.dumps(fields)})"
        changes = [each.change for each in inputs]
        gr.on(
            changes,
            None,
            inputs,
            js=f"(...values) => {form}.store(values)",
            trigger_mode="multiple",
        )
        load(None, outputs=inputs, js=f"() => {form}.recall()")
        reset(None, outputs=inputs, js=f"() => {form}.empty()")

    def look(self, form: Form, marks: Marks, settled: dict[str, Any], say: Translator) -> Look:
        """`settled` has the values that the last check found, if the form is still that one."""
        look: Look = {}
        for name, field in FIELDS.items():
            default = _default(field, form, settled)
            properties: dict[str, Any] = {"interactive": field.applies(form)}
            if field.kind in _TYPED:
                properties["placeholder"] = default
            if field.kind is Kind.RADIO:
                properties["choices"] = _choices(field, say)
            problems = [message for marked, message in marks if marked == name]
            look[self.by_name[name]] = properties
            look[self.cells[name]] = {"visible": _is_shown(field, form)}
            look[self.notes[name]] = {"value": _note(field, form, problems, default, say)}
        return look


def _is_shown(field: Field, form: Form) -> bool:
    """The advanced settings never come and go. Those of another task are greyed out."""
    return field.applies(form) or field in SECTIONS["advanced"]


def _component(field: Field) -> tuple[Any, dict[str, Any]]:
    match field.kind:
        case Kind.SWITCH:
            return gr.Checkbox, {}
        case Kind.RADIO:
            return gr.Radio, {"choices": _choices(field, Translator())}
        case Kind.TICKS:
            return gr.CheckboxGroup, {"choices": list(field.choices)}
        case Kind.MENU:
            return gr.Dropdown, {"choices": [(each or "-", each) for each in field.choices]}
        case Kind.PATHS | Kind.LINES:
            return gr.Textbox, {"lines": 2, "max_lines": 14}
    return gr.Textbox, {"max_lines": 1}


def _choices(field: Field, say: Translator) -> list[tuple[str, str]]:
    return [(say(f"{field.name}.{choice}"), choice) for choice in field.choices]


def _default(field: Field, form: Form, settled: dict[str, Any]) -> str:
    """What an empty field stands for. Nothing is shown where only a check can tell."""
    name, value = field.name, None
    if name in settled:
        value = settled[name]
    elif name == "lora_rank":
        value = USUAL_RANK
    elif field.is_flag:
        command = parsed(f"--task={form['task']}")
        if name.startswith(_FIXED_DEFAULTS):
            value = getattr(command.args, name, None)
        if form["source"] == "recipe":
            recipe = parsed(f"--config={form['recipe']}")
            value = shlex.join(recipe.settings[name].values) if recipe.given(name) else value
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    if isinstance(value, float):
        return f"{value:g}"
    return "" if value is None or isinstance(value, bool) else str(value)


def help_of(field: Field, say: Translator) -> str:
    """English is the parser's, unless the field takes something other than the flag does."""
    key = f"help.{field.name}"
    if say.has(key):
        return say(key)
    return " ".join((action_of(field.name).help or "").replace("%%", "%").replace("`", "").split())


def _note(field: Field, form: Form, problems: list[str], default: str, say: Translator) -> Html:
    is_radio = field.kind is Kind.RADIO  # It explains the choice that has been made.
    words = [say(f"{field.name}_help.{form[field.name]}") if is_radio else help_of(field, say)]
    if field.name == "data_path":
        words.insert(0, say(f"data_help.{form['task']}"))
    if default and field.kind in (Kind.MENU, Kind.TICKS):
        words.append(say("form.default", value=default))
    flag = tag("code", field.flag) if field.is_flag else None
    errors = (tag("p.problem", problem, role="alert") for problem in problems)
    return joined([*errors, tag("p.help", " ".join(words), " ", flag)])
