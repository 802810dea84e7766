"""Rows of conversations, as tokens of which only the answers count."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_ext.chat.template import ChatTemplate, Messages, is_conversation
from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.errors import UsageError, collecting
from megatron_ext.files.text import json_lines, read_text

_PAIRS = (("prompt", "response"), ("prompt", "completion"))
_MOST_PROBLEMS = 10


@dataclass(frozen=True)
class Example:
    tokens: np.ndarray
    is_answer: np.ndarray

    def __getitem__(self, span: slice) -> "Example":
        return Example(self.tokens[span], self.is_answer[span])

    @property
    def has_target(self) -> bool:
        return bool(self.is_answer[1:].any())

    def last_exchange(self) -> tuple[list[int], list[int]]:
        """All before the last answer, and that answer."""
        end = np.flatnonzero(self.is_answer)[-1] + 1
        start = max(np.flatnonzero(~self.is_answer[:end]), default=0) + 1
        return self.tokens[:start].tolist(), self.tokens[start:end].tolist()


class Encoder:
    def __init__(self, tokenizer: Tokenizer, template_file: str | None) -> None:
        self.tokenizer, self.no_template = tokenizer, UsageError()
        self.template: ChatTemplate | None = None
        try:
            self.template = ChatTemplate(tokenizer, template_file)
        except UsageError as error:
            if template_file:
                raise
            self.no_template = error

    def read(self, path: str) -> list[Example]:
        examples: list[Example] = []
        problems: list[str] = []
        for place, row in json_lines(path, read_text(path)):
            with collecting(problems):
                examples += self._encode(row, place)
            if len(problems) >= _MOST_PROBLEMS:
                break
        if problems or not examples:
            raise UsageError(*problems or [f"{path} has no rows."])
        return examples

    def _encode(self, row: Any, place: str) -> Iterator[Example]:
        messages, is_pair = _messages(row, place)
        if self.tokenizer.kind == "SFTTokenizer":
            yield from self._by_upstream(messages, place)
        elif self.template:
            yield _templated(self.template, messages, place)
        elif is_pair:
            yield self._plain(messages[0]["content"], messages[1]["content"], place)
        else:
            raise self.no_template

    def _plain(self, prompt: str, response: str, place: str) -> Example:
        tokenizer = self.tokenizer
        if tokenizer.eod is None:
            raise UsageError("an answer needs a token to end it: give --eod-token.")
        try:
            asked, answer = (list(tokenizer.tokenize(text)) for text in (prompt, response))
        except ValueError as error:
            raise UsageError(f"{place}: a {tokenizer.kind} takes ids, such as 1 2 3.") from error
        for token in tokenizer.tokenize("") if tokenizer.reads_text else []:
            answer.remove(token)  # What the tokenizer puts around every text.
        asked = asked[: -1 if tokenizer.appends_eod() else None] or [tokenizer.eod]
        tokens = np.array([*asked, *answer, tokenizer.eod], np.int32)
        if not 0 <= tokens.min() <= tokens.max() < tokenizer.vocab_size:
            raise UsageError(f"{place} has ids outside the {tokenizer.vocab_size} tokens.")
        return Example(tokens, np.arange(len(tokens)) >= len(asked))

    def _by_upstream(self, messages: Messages, place: str) -> Iterator[Example]:
        """In its format, each system message starts another conversation."""
        starts = sorted({0, *(i for i, each in enumerate(messages) if each["role"] == "system")})
        for start, end in itertools.pairwise([*starts, len(messages)]):
            try:
                tokens, targets = self.tokenizer.tokenize_conversation(
                    messages[start:end], return_target=True, add_generation_prompt=False
                )
            except (AssertionError, ValueError) as error:
                raise UsageError(f"{place}: the SFTTokenizer refuses it. {error}") from error
            yield Example(np.asarray(tokens, np.int32), np.asarray(targets) >= 0)


def _messages(row: Any, place: str) -> tuple[Messages, bool]:
    """And whether the row was a prompt and a response."""
    row = row if isinstance(row, dict) else {}
    pair = next((keys for keys in _PAIRS if row.keys() >= set(keys)), None)
    messages = row.get("messages")
    if is_pair := bool(pair and messages is None):
        roles = zip(("user", "assistant"), pair or (), strict=True)
        messages = [{"role": role, "content": row[key]} for role, key in roles]
    if messages is None or not is_conversation(messages):
        raise UsageError(
            f'{place}: a row needs "prompt" and "response", or "messages" of "role" and "content", '
            "all of them text."
        )
    messages = [message | {"role": _role(message["role"])} for message in messages]
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise UsageError(f'{place}: no message after the first has the role "assistant".')
    try:
        "".join(message["content"] for message in messages).encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{place} is not valid Unicode.") from error
    return messages, is_pair


def _role(given: str) -> str:
    """A template would write "Assistant" as it is, and that turn would get no loss."""
    usual = given.strip().casefold()
    return usual if usual in ("system", "user", "assistant", "tool") else given


def _templated(template: ChatTemplate, messages: Messages, place: str) -> Example:
    """An answer is all that its turn adds to the text that asks for it."""
    text = template.render(messages, place, asks_for_answer=False)
    encoded = template.library(
        text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    starts, ends = np.reshape(encoded["offset_mapping"], (-1, 2)).T
    is_answer, cursor = np.zeros(len(starts), bool), 0
    for turn, message in enumerate(messages):
        content = message["content"].strip()
        found = text.find(content, cursor)
        cursor = found + len(content) if found >= 0 else cursor
        if turn == 0 or message["role"] != "assistant":
            continue
        asking = template.render(messages[:turn], place)
        answered = template.render(messages[: turn + 1], place, asks_for_answer=False)
        if text.startswith(answered) and answered.startswith(asking):
            first, cursor = len(asking), len(answered)
            is_answer |= (ends > first) & (starts < cursor)
        elif found >= 0:  # The template rewrites earlier turns: the content, and the token after.
            is_answer |= (ends > found) & (starts <= cursor)
    if not is_answer.any():
        raise UsageError(f"{place}: the chat template writes no answer. See --chat-template.")
    return Example(np.array(encoded["input_ids"], np.int32), is_answer)
