"""Rows of preferences and rows of prompts, as tokens. SFT's readers and masks do most of it."""

import math
from typing import Any

import numpy as np

from megatron_ext.chat.conversations import Example
from megatron_ext.chat.rows import (
    COLUMNS,
    Conversation,
    as_turns,
    listed_keys,
    messages_or_text,
    read_row,
    renamed,
)
from megatron_ext.chat.template import common_length
from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.files.records import InvalidRecord
from megatron_ext.preprocess.conversations import ConversationReader, EncodedRow
from megatron_ext.preprocess.options import ConversationOptions

Row = dict[str, Any]

_PROMPT_KEYS = ("prompt", "messages", "conversations")
_SETTING_KEYS = ("system", "tools", "chat_template_kwargs")
_LIKE_A_PROMPT = ("question", "query", "problem", "context", *_SETTING_KEYS)
_NEEDS_A_PAIR = (
    'a row needs "chosen" and "rejected", or "messages" with "rejected_response" or '
    '"rejected_messages"'
)


class AnswerReader(ConversationReader):
    """With `is_plain`, texts get no template. With `is_scored`, all of a text counts alike."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        options: ConversationOptions,
        cache: str | None,
        is_plain: bool,
        is_scored: bool = False,
    ) -> None:
        super().__init__(tokenizer, options, cache)
        self.is_plain = is_plain
        self.is_scored = is_scored
        self.variant = f"{type(self).__name__} {is_plain} {is_scored}"

    def take_prompt(self, left: Row) -> Any:
        """A text, messages, or `None`."""
        for key in _PROMPT_KEYS:
            if left.get(key):
                value = messages_or_text(left.pop(key), key)
                if not isinstance(value, str | list):
                    raise InvalidRecord(f'"{key}" must be a text, or a list of messages.')
                return value
        if not (left.get("instruction") or left.get("input")):
            return None
        keys = [key for key in ("instruction", "input", "history") if key in left]
        chat = read_row({"instruction": "", "output": "?"} | {key: left.pop(key) for key in keys})
        if not chat.is_pair:
            return chat.messages[:-1]
        return chat.messages[0]["content"] + chat.separator * self.goes_without_template(chat)

    def goes_without_template(self, chat: Conversation) -> bool:
        return chat.is_pair and (self.is_plain or not self.encoder.template)

    def encode_answer(self, chat: Conversation, notes: set[str]) -> Example:
        if self.goes_without_template(chat):
            notes |= chat.unread
            prompt, answer = (message["content"] for message in chat.messages)
            return self.joined(prompt + chat.separator, answer)
        examples = self.encoder.encode(chat, notes)
        if len(examples) != 1 or not examples[0].has_target:
            raise InvalidRecord("the chat template does not write its answer as one text.")
        return examples[0]

    def joined(self, prompt: str, answer: str) -> Example:
        if self.is_scored:  # Nothing is predicted, so no token need stand before the answer.
            gap = "" if self.encoder.tokenizer.reads_text else " "
            return self.encoder.plain(prompt + gap + answer, "")
        return self.encoder.plain(prompt, answer)


class PairReader(AnswerReader):
    """A row gives two examples, the chosen one first, and its margin."""

    keys = (*COLUMNS, "chosen", "rejected", "rejected_response", "rejected_messages", "margin")

    def encode_row(self, row: Row, place: str, notes: set[str]) -> list[EncodedRow]:
        left = renamed(row, self.columns)
        margin = _margin(left.pop("margin", 0))
        if margin and not self.is_scored:
            notes.add("have a margin, which only a reward model's loss takes")
        settings = {key: left.pop(key) for key in _SETTING_KEYS if key in left}
        prompt, chosen, rejected = self._take_pair(left, row)
        notes.update(f"have the key {key!r}, which is not read" for key in left if left[key] != "")
        is_text = isinstance(chosen, str) and isinstance(rejected, str)
        if is_text and prompt is None:
            _require_no_prompt(left | settings)
            start = _prompt_length(chosen, rejected)
            if not start:
                notes.add("have no prompt, and their two texts do not begin alike")
            examples = [self.joined(text[:start], text[start:]) for text in (chosen, rejected)]
        else:
            if not is_text:
                prompt, chosen, rejected = self._as_messages(prompt, chosen, rejected)
            rows = (settings | {"prompt": prompt, "completion": x} for x in (chosen, rejected))
            examples = [self.encode_answer(read_row(each), notes) for each in rows]
        if np.array_equal(examples[0].tokens, examples[1].tokens):
            notes.add("have the same answer as chosen and as rejected, and are left out")
            return []
        return [EncodedRow(examples, margin)]

    def _take_pair(self, left: Row, row: Row) -> tuple[Any, Any, Any]:
        """The prompt, if it stands apart, the chosen answer and the rejected one."""

        def take(key: str) -> Any:
            value = messages_or_text(left.pop(key), key)
            if isinstance(value, dict):  # ShareGPT's is one message.
                return [value]
            if not isinstance(value, str | int | list) or value == []:
                raise InvalidRecord(f'"{key}" must be a text, or a list of messages.')
            return value if isinstance(value, list) else str(value)

        if "chosen" in left and "rejected" in left:
            return self.take_prompt(left), take("chosen"), take("rejected")
        if "messages" in left and "rejected_messages" in left:
            return None, take("messages"), take("rejected_messages")
        if "messages" in left and "rejected_response" in left:
            messages = as_turns("user", take("messages"))
            return messages[:-1], messages[-1:], take("rejected_response")
        raise InvalidRecord(
            f"{_NEEDS_A_PAIR}. It has {listed_keys(row)}; --data-columns maps others."
        )

    def _as_messages(self, prompt: Any, *answers: Any) -> tuple[list[Any], list[Any], list[Any]]:
        """The messages that both conversations begin with, and the rest of each."""
        chosen, rejected = (_whole_conversation(prompt, answer) for answer in answers)
        start = 0
        while start < min(len(chosen), len(rejected)) - 1 and chosen[start] == rejected[start]:
            start += 1
        if not self.is_scored and not all(_is_answer(each[start]) for each in (chosen, rejected)):
            raise InvalidRecord("its two conversations differ before an answer, in their prompts.")
        return chosen[:start], chosen[start:], rejected[start:]


class PromptReader(AnswerReader):
    """A row gives one example, its prompt, and all that a reward may want to know of it."""

    def encode_row(self, row: Row, place: str, notes: set[str]) -> list[EncodedRow]:
        columns = renamed(row, self.columns)
        settings = {key: columns[key] for key in _SETTING_KEYS if key in columns}
        prompt = self.take_prompt(columns)
        if not prompt:
            raise InvalidRecord(
                f'a row needs a "prompt", "messages" or an "instruction". It has '
                f"{listed_keys(row)}; --data-columns maps other names."
            )
        while isinstance(prompt, list) and len(prompt) > 1 and _is_answer(prompt[-1]):
            notes.add("end in an answer, which is left out of the prompt")
            prompt = prompt[:-1]
        asked = settings | {"prompt": prompt}
        chat = read_row(asked | {"completion": "?"})
        notes |= chat.unread
        tokens = np.array(self._tokens(chat), np.int32)
        messages = None if self.goes_without_template(chat) else chat.messages[:-1]
        extra = {"place": place, "asked": asked, "messages": messages, "columns": columns}
        return [EncodedRow([Example(tokens, np.zeros(len(tokens), bool))], extra)]

    def _tokens(self, chat: Conversation) -> list[int]:
        if self.goes_without_template(chat):
            # Without the end of the text, which follows an answer.
            return self.encoder.plain(chat.messages[0]["content"], "").tokens[:-1].tolist()
        if not (template := self.encoder.template):
            raise self.encoder.no_template
        text = template.apply(chat.messages[:-1], True, chat.tools, chat.switches)
        return template.library.encode(text, add_special_tokens=False)


def _margin(value: Any) -> float:
    try:
        margin = float(value or 0)  # A table has it as text, and may leave it empty.
    except (TypeError, ValueError):
        margin = math.nan
    if not math.isfinite(margin):
        raise InvalidRecord(f'its "margin" is {str(value)[:40]!r}, which is not a number.')
    return margin


def _require_no_prompt(left: Row) -> None:
    """Of two texts that are taken to have their prompt in them."""
    if key := next((key for key in _LIKE_A_PROMPT if left.get(key)), None):
        raise InvalidRecord(
            f"it has {key!r} but no prompt, so its answers would be trained alone. Name the "
            "prompt's column, as in --data-columns prompt=question."
        )


def _whole_conversation(prompt: Any, answer: Any) -> list[Any]:
    turns = as_turns("assistant", answer)
    if not prompt or (len(turns) > 1 and not _is_answer(turns[0])):  # It repeats the prompt.
        return turns
    return [*as_turns("user", prompt), *turns]


def _is_answer(message: Any) -> bool:
    role = message.get("role", message.get("from")) if isinstance(message, dict) else None
    return str(role).strip().casefold() in ("assistant", "gpt", "model", "bot", "function_call")


def _prompt_length(chosen: str, rejected: str) -> int:
    """What both begin with, without a last space, which belongs to the answer's first token."""
    length = common_length(chosen, rejected)
    return length - chosen[:length].endswith(" ")
