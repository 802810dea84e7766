"""The Try tab: a chat with a model that stays loaded."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gradio as gr

from megatron_ext.errors import UsageError
from megatron_ext.ui.drawing import QUIETLY, Labels, Look, Values, keep_drawn, panel
from megatron_ext.ui.loaded_model import ModelSlot, Served
from megatron_ext.ui.markup import Html, joined, tag
from megatron_ext.ui.run_status import status_of
from megatron_ext.ui.runs import find_runs, model_path
from megatron_ext.ui.texts import Translator

# By field of the request: the lowest value, the highest, the first, and the slider's step.
_SLIDERS = {
    "temperature": (0, 2, 0.7, 0.05),
    "top_p": (0.05, 1, 1, 0.05),
    "top_k": (0, 200, 0, 1),
    "repetition_penalty": (1, 2, 1, 0.05),
}
_WHOLE_NUMBERS = ("max_tokens", "seed")


@dataclass
class Conversation:
    messages: list[dict[str, str]] = field(default_factory=list)
    problem: str = ""
    is_loading: bool = False
    model: str = ""
    """The one that has answered. Another starts a new conversation."""


class TryTab:
    def __init__(self, root: Path, labels: Labels) -> None:
        self.root = root
        self.slot = ModelSlot()
        self.conversation = gr.State(Conversation())
        with gr.Row():
            with gr.Column(scale=1, min_width=320, elem_classes="plain"):
                self._settings(labels)
            with gr.Column(scale=3, elem_classes="plain"):
                self.status = panel("model-status")
                self.transcript = panel("transcript", autoscroll=True, max_height=470)
                self.message = labels.make(gr.Textbox, "try.message", max_lines=6)
                with gr.Row():
                    self.send = labels.make(gr.Button, "try.send", variant="primary", size="md")
                    self.interrupt = labels.make(gr.Button, "try.interrupt", size="md")
                    self.clear = labels.make(gr.Button, "try.clear", size="md")

    def _settings(self, labels: Labels) -> None:
        self.model = labels.make(
            gr.Dropdown, "try.model", allow_custom_value=True, interactive=True
        )
        with gr.Row():
            self.load = labels.make(gr.Button, "try.load", size="md", min_width=90)
            self.unload = labels.make(gr.Button, "try.unload", size="md", min_width=90)
        self.system = labels.make(gr.Textbox, "try.system")
        self.is_plain = labels.make(gr.Checkbox, "try.plain")
        self.sampling = {}
        for name, (lowest, highest, first, step) in _SLIDERS.items():
            limits = {"minimum": lowest, "maximum": highest, "value": first, "step": step}
            self.sampling[name] = labels.make(gr.Slider, f"try.{name}", buttons=[], **limits)
        with gr.Row():
            for name in _WHOLE_NUMBERS:
                self.sampling[name] = labels.make(gr.Textbox, f"try.{name}", min_width=90)

    def connect(self, language: gr.Radio, opened: Any) -> None:
        self.language = language
        state = self.conversation
        # The browser empties the box. The server would be too late for what is typed next.
        self.sent = gr.Textbox(visible=False)
        boxes = [self.sent, self.message]
        sending = [self.send.click, self.message.submit]
        taken = gr.on(sending, None, self.message, boxes, js='(text) => [text, ""]')
        inputs = {state, language, self.model, self.sent, self.system, self.is_plain}
        inputs |= set(self.sampling.values())
        outputs = [state, self.message]
        answering = taken.then(self._answer, inputs, outputs, trigger_mode="always_last", **QUIETLY)
        self.interrupt.click(self._interrupt, state, outputs, cancels=[answering], **QUIETLY)
        self.clear.click(Conversation, outputs=state, cancels=[answering], **QUIETLY)
        self.load.click(self._load, {language, self.model}, state, cancels=[answering], **QUIETLY)
        self.unload.click(self._unload, outputs=state, cancels=[answering], **QUIETLY)
        triggers = [opened, state.change, language.change]
        outputs = [self.status, self.transcript, self.model]
        keep_drawn(self._draw, triggers, [state, language], outputs)

    def _draw(self, values: Values) -> Look:
        say = Translator(values[self.language])
        conversation = values[self.conversation]
        turns = [
            tag(f"div.turn.{each['role']}", each["content"] or "…")
            for each in conversation.messages
        ]
        if conversation.problem:
            turns.append(tag("p.reason.failed", say.message(conversation.problem), role="alert"))
        trained = [name for name, run in find_runs(self.root).items() if status_of(run).saved_step]
        return {
            self.status: {"value": _status(self.slot.served, conversation.is_loading, say)},
            self.transcript: {"value": joined(turns)},
            self.model: {"choices": trained},
        }

    def _chosen_model(self, values: Values) -> str:
        """A run's name stands for its checkpoints."""
        name = (values[self.model] or "").strip()
        if not name:
            raise UsageError(Translator(values[self.language])("try.choose"))
        return model_path(self.root, name)

    def _load(self, values: Values) -> Iterator[Conversation]:
        yield Conversation(is_loading=True)
        try:
            self.slot.load(self._chosen_model(values))
        except UsageError as error:
            yield Conversation(problem="\n".join(error.problems))
        else:
            yield Conversation()

    def _interrupt(self, conversation: Conversation) -> tuple[Conversation, Any]:
        """A question that has no answer yet goes back into its box."""
        if conversation.is_loading:
            self.slot.unload()
        messages, model = conversation.messages, conversation.model
        if not messages or messages[-1]["content"]:
            return Conversation(messages, model=model), gr.skip()
        return Conversation(messages[:-2], model=model), messages[-2]["content"]

    def _unload(self) -> Conversation:
        self.slot.unload()
        return Conversation()

    def _answer(self, values: Values) -> Iterator[tuple[Conversation, Any]]:
        text, before = values[self.sent], values[self.conversation]
        if not text:
            yield gr.skip(), gr.skip()
            return
        try:
            name, request = self._chosen_model(values), self._sampling(values)
            before = before if before.model == name else Conversation(model=name)
            messages = [*before.messages, {"role": "user", "content": text}]
            is_loaded = self.slot.served is not None and self.slot.served.name == name
            waiting = Conversation(_with_answer(messages, ""), is_loading=not is_loaded, model=name)
            yield waiting, gr.skip()
            served = self.slot.holding(name)
            if served.has_template and not values[self.is_plain]:
                system = [{"role": "system", "content": values[self.system]}]
                request["messages"] = system + messages if values[self.system] else messages
            else:
                request["prompt"] = text
            answer = ""
            for piece in served.answer(request):
                answer += piece
                yield Conversation(_with_answer(messages, answer), model=name), gr.skip()
        except UsageError as error:  # The message goes back into its box.
            yield Conversation(before.messages, "\n".join(error.problems), model=before.model), text

    def _sampling(self, values: Values) -> dict[str, Any]:
        say = Translator(values[self.language])
        request = {name: values[self.sampling[name]] for name in _SLIDERS}
        request["top_k"] = round(request["top_k"] or 0)
        for name in _WHOLE_NUMBERS:
            typed = (values[self.sampling[name]] or "").strip()
            if typed and not typed.isdecimal():
                raise UsageError(f"{say(f'try.{name}')}: {say('problems.whole_number')}")
            request[name] = int(typed) if typed else None
        return request


def _with_answer(messages: list[dict[str, str]], answer: str) -> list[dict[str, str]]:
    return [*messages, {"role": "assistant", "content": answer}]


def _status(served: Served | None, is_loading: bool, say: Translator) -> Html:
    if is_loading:
        return tag("p.facts", say("try.loading"))
    if served is None:
        return tag("p.facts", say("try.nothing_loaded"))
    facts = [say("try.loaded", name=served.name)]
    if served.step is not None:
        facts.append(say("try.step", step=served.step))
    if not served.has_template:
        facts.append(say("try.no_template"))
    return tag("p.facts", " · ".join(facts))
