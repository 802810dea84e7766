"""How the tabs keep their components up to date.

A tab has one function that says how everything should look, given the user's input. Handlers only
change that input. So what is shown cannot lag behind it, whichever event came last.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gradio as gr

from megatron_ext.ui.texts import Translator

Look = dict[Any, dict[str, Any]]
"""By component: its properties."""
Values = dict[Any, Any]
"""By component: its value, as Gradio hands a set of inputs to a handler."""

QUIETLY: dict[str, Any] = {
    "show_progress": "hidden",
    "show_progress_on": [],
    "api_visibility": "private",
}

# Reports a click on a button inside an HTML component, with the button's data-choice.
_REPORT_CHOICES = """
element.addEventListener("click", (event) => {
    const chosen = event.target.closest("[data-choice]");
    if (chosen) trigger("click", {choice: chosen.dataset.choice});
});
"""


def panel(name: str | None = None, **options: Any) -> gr.HTML:
    """A place for our own markup."""
    options.setdefault("js_on_load", _REPORT_CHOICES)
    return gr.HTML("", elem_id=name, apply_default_css=False, **options)


def keep_drawn(
    draw: Callable[[Values], Look],
    triggers: Sequence[Any],
    inputs: Iterable[Any],
    outputs: Iterable[Any],
) -> None:
    """Call `draw` after each trigger, and send the browser only what has changed."""
    sent = gr.State({})

    def update(values: Values) -> Values:
        before = values[sent]
        after = dict(before)
        updates = {}
        for component, properties in draw(values).items():
            old = before.get(component._id, {})
            new = {key: value for key, value in properties.items() if old.get(key, ...) != value}
            if new:
                updates[component] = gr.update(**new)
                after[component._id] = old | new
        return updates | {sent: after}

    # One drawing at a time, and the last with the latest input. It need not wait in the queue.
    promptly: dict[str, Any] = {"trigger_mode": "always_last", "queue": False}
    gr.on(triggers, update, {sent, *inputs}, [sent, *outputs], **promptly, **QUIETLY)


class Labels:
    """Makes the components whose words depend on nothing but the language."""

    def __init__(self) -> None:
        self.keys: dict[Any, str] = {}

    def make(self, kind: Any, key: str, **options: Any) -> Any:
        component = kind(**{_worded_property(kind): Translator()(key)}, **options)
        self.keys[component] = key
        return component

    def look(self, say: Translator) -> Look:
        return {each: {_worded_property(type(each)): say(key)} for each, key in self.keys.items()}


def _worded_property(kind: Any) -> str:
    return "value" if kind is gr.Button else "label"
