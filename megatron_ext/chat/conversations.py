"""Conversations in JSONL, as tokens. Only the assistant's tokens count towards the loss.

A row has "messages", or a prompt and a response. Messages need a chat template. Without one, a
prompt and its response are simply joined.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_ext.chat.template import ChatTemplate, Messages, is_conversation, with_usual_roles
from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.errors import UsageError, collecting
from megatron_ext.files.data_files import read_data
from megatron_ext.files.records import json_lines

_PAIRS = (("prompt", "response"), ("prompt", "completion"))
_MOST_PROBLEMS = 10


@dataclass(frozen=True)
class Example:
    """One conversation's tokens, and for each whether the assistant wrote it."""

    tokens: np.ndarray
    is_answer: np.ndarray

    def __getitem__(self, span: slice) -> "Example":
        return Example(self.tokens[span], self.is_answer[span])

    @property
    def has_target(self) -> bool:
        return bool(self.is_answer[1:].any())

    def last_exchange(self) -> tuple[list[int], list[int]]:
        """The tokens before the last answer, and those of that answer."""
        end = np.flatnonzero(self.is_answer)[-1] + 1
        start = max(np.flatnonzero(~self.is_answer[:end]), default=0) + 1
        return self.tokens[:start].tolist(), self.tokens[start:end].tolist()


class ConversationEncoder:
    """Turns a file's rows into examples."""

    def __init__(self, tokenizer: Tokenizer, template_file: str | None) -> None:
        self.tokenizer = tokenizer
        self.no_template = UsageError()  # Raised only if a row turns out to need a template.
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
        for place, row in json_lines(path, read_data(path)):
            with collecting(problems):
                examples += self._encode(row, place)
            if len(problems) >= _MOST_PROBLEMS:
                break
        if problems:
            raise UsageError(*problems)
        if not examples:
            raise UsageError(f"{path} has no rows.")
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
            asked = list(tokenizer.tokenize(prompt))
            answer = tokenizer.tokenize_bare(response)
        except ValueError as error:
            raise UsageError(f"{place}: a {tokenizer.kind} takes ids, such as 1 2 3.") from error
        if tokenizer.appends_eod():
            asked = asked[:-1]
        if not asked:  # The answer's first token needs one before it.
            asked = [tokenizer.eod]
        tokens = np.array([*asked, *answer, tokenizer.eod], np.int32)
        if not 0 <= tokens.min() <= tokens.max() < tokenizer.vocab_size:
            raise UsageError(f"{place} has ids outside the {tokenizer.vocab_size} tokens.")
        return Example(tokens, np.arange(len(tokens)) >= len(asked))

    def _by_upstream(self, messages: Messages, place: str) -> Iterator[Example]:
        """In the SFTTokenizer's format, each system message starts another conversation."""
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
    """A row's messages, and whether they were given as a prompt and a response."""
    if not isinstance(row, dict):
        row = {}
    messages = row.get("messages")
    is_pair = False
    for prompt, response in _PAIRS:
        if messages is None and prompt in row and response in row:
            is_pair = True
            messages = [
                {"role": "user", "content": row[prompt]},
                {"role": "assistant", "content": row[response]},
            ]
    if messages is None or not is_conversation(messages):
        raise UsageError(
            f'{place}: a row needs "prompt" and "response", or "messages" of "role" and "content", '
            "all of them text."
        )
    messages = with_usual_roles(messages)
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise UsageError(f'{place}: no message after the first has the role "assistant".')
    try:
        "".join(message["content"] for message in messages).encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{place} is not valid Unicode.") from error
    return messages, is_pair


def _templated(template: ChatTemplate, messages: Messages, place: str) -> Example:
    """Finds each answer by rendering the conversation before and after the assistant's turn."""
    text = template.render(messages, place, asks_for_answer=False)
    encoded = template.library(
        text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    starts, ends = np.reshape(encoded["offset_mapping"], (-1, 2)).T
    is_answer = np.zeros(len(starts), bool)
    cursor = 0  # How far into the text the turns so far reach.
    for turn, message in enumerate(messages):
        content = message["content"].strip()
        found = text.find(content, cursor)
        if found >= 0:
            cursor = found + len(content)
        if turn == 0 or message["role"] != "assistant":
            continue
        asking = template.render(messages[:turn], place)
        answered = template.render(messages[: turn + 1], place, asks_for_answer=False)
        if text.startswith(answered) and answered.startswith(asking):
            cursor = len(answered)
            is_answer |= (ends > len(asking)) & (starts < cursor)
        elif found >= 0:  # The template rewrites earlier turns: the content, and the token after.
            is_answer |= (ends > found) & (starts <= cursor)
    if not is_answer.any():
        raise UsageError(f"{place}: the chat template writes no answer. See --chat-template.")
    return Example(np.array(encoded["input_ids"], np.int32), is_answer)
