"""Conversations as tokens. Only the assistant's tokens count towards the loss.

Messages need a chat template. Without one, a prompt and its response are simply joined.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from megatron_ext.chat.rows import REASONING_KEYS, Conversation
from megatron_ext.chat.template import ChatTemplate, Messages, common_length
from megatron_ext.chat.turns import Passage, passages
from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.errors import UsageError
from megatron_ext.files.records import InvalidRecord

_KEYS_OF_OURS = {"role", "content", "tool_calls", "tool_call_id", *REASONING_KEYS}
_NO_END = "end their answers with no special token, so generation will not know when to stop"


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
        self.added = set(self.template.library.added_tokens_decoder if self.template else ())

    def stop_tokens(self) -> list[int]:
        if self.template:
            return self.template.stop_tokens()
        return [] if self.tokenizer.eod is None else [self.tokenizer.eod]

    def encode(self, chat: Conversation, notes: set[str]) -> list[Example]:
        """`notes` gains what a user should know of this row."""
        notes |= chat.unread
        if not chat.trained:
            notes.add("have only answers of weight 0, and are left out")
            return []
        if self.tokenizer.kind == "SFTTokenizer":
            return list(self._by_upstream(chat, notes))
        if self.template:
            if not self.template.ending.token:
                notes.add(_NO_END)
            keys = {key for message in chat.messages for key in message} - _KEYS_OF_OURS
            for key in filter(lambda key: not self._template_names(key), keys):
                notes.add(f"have a message with the key {key!r}, which the template does not read")
            found = passages(self.template, chat, notes)
            return [self._templated(self.template, passage) for passage in found]
        if chat.is_pair:
            prompt, response = (message["content"] for message in chat.messages)
            return [self.plain(prompt + chat.separator, response)]
        raise self.no_template

    def _template_names(self, key: str) -> bool:
        source = self.template and (self.template.template or self.template.library.chat_template)
        return re.search(rf"""[.'"]{re.escape(key)}\b""", str(source)) is not None

    def _templated(self, template: ChatTemplate, passage: Passage) -> Example:
        encoded = template.library(
            passage.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens = np.array(encoded["input_ids"], np.int32)
        starts, ends = np.reshape(encoded["offset_mapping"], (-1, 2)).T
        is_answer = np.zeros(len(tokens), bool)
        for start, end in passage.answers:
            inside = np.flatnonzero((ends > start) & (starts < end))
            # A role's token can swallow the spaces after it, and is still part of the prompt.
            if len(inside) and starts[inside[0]] < start and tokens[inside[0]] in self.added:
                inside = inside[1:]
            is_answer[inside] = True
        return Example(tokens, is_answer)

    def plain(self, prompt: str, response: str) -> Example:
        tokenizer = self.tokenizer
        if tokenizer.eod is None:
            raise UsageError("an answer needs a token to end it: give --eod-token.")
        joined = prompt + response
        if not tokenizer.reads_text:
            joined = f"{prompt} {response}".strip()
        try:
            asked, both = (self.unended(text) for text in (prompt, joined))
        except ValueError as error:
            raise InvalidRecord(f"a {tokenizer.kind} takes ids, such as 1 2 3.") from error
        start = common_length(asked, both)  # A token across the border is the answer's.
        if start == 0:  # The answer's first token needs one before it.
            both.insert(0, tokenizer.eod)
            start = 1
        tokens = np.array([*both, tokenizer.eod], np.int32)
        if not 0 <= tokens.min() <= tokens.max() < tokenizer.vocab_size:
            raise InvalidRecord(f"it has ids outside the {tokenizer.vocab_size} tokens.")
        return Example(tokens, np.arange(len(tokens)) >= start)

    def unended(self, text: str) -> list[int]:
        tokens = list(self.tokenizer.tokenize(text))
        return tokens[:-1] if self.tokenizer.appends_eod() else tokens

    def _by_upstream(self, chat: Conversation, notes: set[str]) -> Iterator[Example]:
        """In the SFTTokenizer's format, each system message starts another conversation."""
        messages: Messages = chat.messages
        answers = [place for place, each in enumerate(messages) if each["role"] == "assistant"]
        if set(answers) - {0, *chat.trained}:
            notes.add("have answers that should not count, but the SFTTokenizer trains on all")
        if chat.tools or any("tool_calls" in each for each in messages):
            notes.add("lose their tools and calls, which the SFTTokenizer does not write")
        starts = sorted({0, *(i for i, each in enumerate(messages) if each["role"] == "system")})
        for start, end in itertools.pairwise([*starts, len(messages)]):
            try:
                tokens, targets = self.tokenizer.tokenize_conversation(
                    messages[start:end], return_target=True, add_generation_prompt=False
                )
            except (AssertionError, ValueError) as error:
                raise InvalidRecord(f"the SFTTokenizer refuses it. {error}") from error
            yield Example(np.asarray(tokens, np.int32), np.asarray(targets) >= 0)
