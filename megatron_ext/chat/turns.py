"""Where a chat template puts each answer, and after which text.

An answer is what its turn adds to the prompt that generation would give the model. It is found by
rendering, never by searching for its words. Many templates rewrite earlier turns, so that one text
cannot hold all the answers after their true prompts. The conversation is then several texts.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_ext.chat.rows import REASONING_KEYS, Conversation
from megatron_ext.chat.template import MARK, ChatTemplate, Messages, common_length
from megatron_ext.files.records import InvalidRecord

_SWITCH = "enable_thinking"
_END = f"{MARK}end{MARK}"
_OTHER_OPENING = (
    "have an answer that does not begin as the template's generation prompt ends. It is trained "
    "as the template writes it"
)


@dataclass
class Passage:
    text: str
    answers: list[tuple[int, int]] = field(default_factory=list)
    """Where each that counts begins and ends."""
    turns: list[int] = field(default_factory=list)
    """The places of their messages."""


def passages(template: ChatTemplate, chat: Conversation, notes: set[str]) -> list[Passage]:
    """Each answer that counts is in one of these. `notes` gains what was odd or lost."""
    renderer = _Renderer(template, chat, notes)
    found = [Passage(renderer.whole)]
    for turn in reversed(chat.trained):
        prompt, answer = renderer.exchange(turn)
        text = prompt + answer
        passage = next((each for each in found if each.text.startswith(text)), None)
        if passage is None:
            passage = Passage(text)
            found.append(passage)
        passage.answers.append((len(prompt), len(text)))
        passage.turns.append(turn)
    found = [each for each in reversed(found) if each.turns]
    if len(found) > 1:
        notes.add("are trained as several texts, since the template rewrites earlier turns")
    if found:
        notes.update(_lost(template, chat, [each.turns[0] for each in found]))
    return found


class _Renderer:
    def __init__(self, template: ChatTemplate, chat: Conversation, notes: set[str]) -> None:
        self.template = template
        self.chat = chat
        self.notes = notes

    @functools.cached_property
    def whole(self) -> str:
        return self.render(self.chat.messages)

    def render(self, messages: Messages, asks: bool = False) -> str:
        return self.template.apply(messages, asks, self.chat.tools, self.chat.switches)

    def exchange(self, turn: int) -> tuple[str, str]:
        """The prompt for this turn, and what the model must produce after it."""
        history, message = self.chat.messages[:turn], self.chat.messages[turn]
        prompt = self.render(history, asks=True)
        is_last = turn == len(self.chat.messages) - 1
        answered = self.whole if is_last else self.render([*history, message])
        if not answered.startswith(prompt):
            prompt = self._switched_prompt(history, answered) or prompt
        if answered.startswith(prompt):
            answer = answered[len(prompt) :]
        else:
            prompt, answer = self._realigned(prompt, history, message)
        answer = self.template.ending.closed(answer, "tool_calls" in message)
        if not answer:
            raise InvalidRecord("the chat template writes no answer. See --chat-template.")
        return prompt, answer

    def _switched_prompt(self, history: Messages, answered: str) -> str | None:
        """A model that can think or not has a prompt for each. The answer shows which it had."""
        for thinks in () if _SWITCH in self.chat.switches else (True, False):
            switches = self.chat.switches | {_SWITCH: thinks}
            prompt = self.template.apply(history, True, self.chat.tools, switches)
            if answered.startswith(prompt):
                self.notes.add(f"have an answer that follows the prompt of {_SWITCH}={thinks}")
                return prompt
        return None

    def _realigned(self, prompt: str, history: Messages, message: Any) -> tuple[str, str]:
        """The turn does not just extend its prompt. A mark shows where the history ends in both."""
        marked = [*history[:-1], history[-1] | {"content": history[-1]["content"] + _END}]
        cue = self._after_mark(marked, asks=True)
        turn = self._after_mark([*marked, message])
        if turn.startswith(cue):  # Only the history differs, as when a system prompt moves.
            return prompt, turn[len(cue) :]
        # The cue starts the answer, mostly with <think>, and the template's own turn does not.
        blank = self._after_mark([*marked, {"role": "assistant", "content": MARK}])
        opening, _, closing = blank.partition(MARK)
        shared = common_length(cue, opening, turn)
        spelled_out = opening + _with_reasoning(message, cue[shared:]) + closing
        if spelled_out.startswith(cue) and "tool_calls" not in message:
            return prompt, spelled_out[len(cue) :]
        self.notes.add(_OTHER_OPENING)
        return prompt[: len(prompt) - len(cue) + shared], turn[shared:]

    def _after_mark(self, messages: Messages, asks: bool = False) -> str:
        _, mark, rest = self.render(messages, asks).rpartition(_END)
        if not mark:
            raise InvalidRecord("the chat template leaves out the message before an answer.")
        return rest


def _with_reasoning(message: dict[str, Any], prefill: str) -> str:
    """The answer as the model says it, where its prompt has opened the reasoning."""
    thought = message.get(REASONING_KEYS[0])
    if thought and prefill.strip() == "<think>":
        return f"{prefill}{thought}\n</think>\n\n{message['content']}"
    return message["content"]


def _lost(template: ChatTemplate, chat: Conversation, last_turns: list[int]) -> Iterator[str]:
    """Renders the passages again with a mark in each part, and reports the marks that are gone."""
    parts: dict[str, str] = {}
    numbers = itertools.count()

    def marked(text: str, part: str) -> str:
        mark = f"{MARK}{next(numbers)}{MARK}"
        parts[mark] = part
        # Templates look for tags such as <tool_response> at the start.
        return text.replace(">", f">{mark}", 1) if text.startswith("<") else mark + text

    def marked_message(message: dict[str, Any], is_trained: bool) -> dict[str, Any]:
        message = dict(message)
        thought, closer, said = message["content"].rpartition("</think>")
        if is_trained and thought.removeprefix("<think>").strip():
            thought = thought.rstrip() + marked("", "reasoning") + "\n"
        if said.strip():
            said = marked(said, f"a {message['role']} message")
        message["content"] = thought + closer + said
        if is_trained and REASONING_KEYS[0] in message:
            message |= dict.fromkeys(REASONING_KEYS, marked("", "reasoning"))
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [renamed(call, "a tool call") for call in calls]
        return message

    def renamed(holder: Any, part: str) -> Any:
        if isinstance(holder, dict) and isinstance(holder.get("function"), dict):
            return holder | {"function": renamed(holder["function"], part)}
        return holder | {"name": marked("", part)} if isinstance(holder, dict) else holder

    used = chat.messages[: max(last_turns) + 1]
    messages = [marked_message(each, place in chat.trained) for place, each in enumerate(used)]
    tools = chat.tools and [renamed(tool, "their tools") for tool in chat.tools]
    renderer = _Renderer(template, replace(chat, messages=messages, tools=tools), set())
    text = "".join("".join(renderer.exchange(turn)) for turn in last_turns)
    for mark, part in parts.items():
        if mark not in text:
            yield f"lose {part}, which the chat template does not write"
