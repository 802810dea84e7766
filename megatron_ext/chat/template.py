"""Chat templates, and the tokens that end a text or a turn.

Training and generation both render through here, so a model is asked as it was taught.
"""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.errors import UsageError
from megatron_ext.files.records import InvalidRecord
from megatron_ext.files.text import read_text

Messages = list[dict[str, Any]]

MARK = "ZQJX"
"""No text has it, and no template escapes or trims it. It shows where a part of a message goes."""
_QUESTION = {"role": "user", "content": "?"}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": MARK, "arguments": {}}}


def _transformers_tokenizer(tokenizer: Tokenizer) -> Any:
    library = getattr(getattr(tokenizer.inner, "_tokenizer", None), "tokenizer", None)
    return library if hasattr(library, "apply_chat_template") else None


def end_tokens(tokenizer: Tokenizer) -> list[int]:
    """The end of a document, and whatever a generation_config.json beside the tokenizer adds."""
    ends = [tokenizer.eod]
    library = _transformers_tokenizer(tokenizer)
    path = Path(library.name_or_path, "generation_config.json") if library else None
    if path and path.is_file():
        try:
            listed = json.loads(read_text(path)).get("eos_token_id")
        except (ValueError, AttributeError) as error:
            raise UsageError(f"{path} is not a JSON object.") from error
        if isinstance(listed, list):
            ends += listed
        else:
            ends.append(listed)
    return [token for token in dict.fromkeys(ends) if isinstance(token, int)]


def pad_token(tokenizer: Tokenizer) -> int | None:
    """The one that transformers' trainers pad with."""
    own = getattr(_transformers_tokenizer(tokenizer), "pad_token_id", None)
    return tokenizer.eod if own is None else own


def start_token(tokenizer: Tokenizer) -> int | None:
    """What stands before a text that has no context: the BOS token, or the end of another text."""
    own = getattr(_transformers_tokenizer(tokenizer) or tokenizer, "bos_token_id", None)
    return tokenizer.eod if own is None or own < 0 else own


def common_length(*sequences: Sequence[Any]) -> int:
    """Of the start that all share."""
    differ = (
        place for place, items in enumerate(zip(*sequences, strict=False)) if len({*items}) > 1
    )
    return next(differ, min(map(len, sequences)))


@dataclass(frozen=True)
class TurnEnding:
    """How a template ends the assistant's turn."""

    token: str | None = None
    """The special token with which the model says that it is done."""
    trailer: str = ""
    """What the template writes after that, which the model never produces."""
    token_after_a_call: str | None = None
    is_in_next_turn: bool = False
    """Whether these tokens open the next turn, as GLM's <|user|> does."""

    def closed(self, answer: str, calls_a_tool: bool) -> str:
        if not self.is_in_next_turn:
            return answer.removesuffix(self.trailer)
        return answer + ((calls_a_tool and self.token_after_a_call) or self.token or "")


class ChatTemplate:
    """The tokenizer's Jinja template, or a file's. transformers renders it, in a sandbox."""

    def __init__(self, tokenizer: Tokenizer, template_file: str | None = None) -> None:
        self.library = _transformers_tokenizer(tokenizer)
        if self.library is None:
            raise UsageError(
                f"a {tokenizer.kind} has no chat templates. Pass --tokenizer-type "
                "HuggingFaceTokenizer --tokenizer-model FOLDER."
            )
        self.template = read_text(template_file) if template_file else None
        if not (self.template or self.library.chat_template):
            raise UsageError("the tokenizer has no chat template. Give one: --chat-template FILE.")
        self.tokenizer = tokenizer

    def apply(
        self,
        messages: Messages,
        asks: bool = False,
        tools: list[Any] | None = None,
        switches: dict[str, Any] | None = None,
    ) -> str:
        """With `asks`, the text ends in the generation prompt."""
        if any("tool_calls" in message for message in messages):
            messages = [_respelled(message, *self._spelling_of_calls) for message in messages]
        if self._needs_parts:
            messages = [_in_parts(message) for message in messages]
        return self._run(messages, asks, tools, switches)

    def encode(self, messages: Messages, place: str, tools: Any, switches: Any) -> list[int]:
        """The prompt for the next answer."""
        try:
            text = self.apply(messages, True, tools, switches)
        except InvalidRecord as error:
            raise UsageError(f"{place}: {error}") from error
        return self.library.encode(text, add_special_tokens=False)

    def _run(
        self, messages: Messages, asks: bool = False, tools: Any = None, switches: Any = None
    ) -> str:
        options = {"chat_template": self.template, "tokenize": False, "tools": tools}
        try:
            return self.library.apply_chat_template(
                messages, add_generation_prompt=asks, **options, **switches or {}
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InvalidRecord(f"the chat template fails on it: {error}") from error

    def _writes_mark(self, *messages: dict[str, Any]) -> bool:
        try:
            return MARK in self._run(list(messages))
        except InvalidRecord:
            return False

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """Those of some vision models take a message's content only as a list of parts."""
        message = {"role": "user", "content": MARK}
        return not self._writes_mark(message) and self._writes_mark(_in_parts(message))

    @functools.cached_property
    def _spelling_of_calls(self) -> tuple[bool, str | None]:
        """Whether it needs a call's arguments as a text, and what it needs for no content."""
        message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        spellings = [(False, ""), (True, ""), (False, None), (True, None)]
        fits = (way for way in spellings if self._writes_mark(_QUESTION, _respelled(message, *way)))
        return next(fits, spellings[0])

    @functools.cached_property
    def ending(self) -> TurnEnding:
        answer = {"role": "assistant", "content": MARK}
        last = self._after_mark(answer)
        between = self._after_mark(answer, _QUESTION)
        ends = end_tokens(self.tokenizer)
        always = self._specials(last[: common_length(last, between)])
        known = [each for each in always if self.library.convert_tokens_to_ids(each) in ends]
        if token := next(iter(known or self._specials(last)), None):
            return TurnEnding(token, last.partition(token)[2])
        if not last.strip() and (token := self._opening_special(between[len(last) :])):
            called = answer | {"tool_calls": [_CALL]}
            result = self._after_mark(called, {"role": "tool", "content": "?"})
            after_call = self._opening_special(result[len(self._after_mark(called)) :])
            return TurnEnding(token, "", after_call, is_in_next_turn=True)
        return TurnEnding()

    def stop_tokens(self) -> list[int]:
        """Those that end the assistant's turn."""
        tokens = filter(None, (self.ending.token, self.ending.token_after_a_call))
        return [self.library.convert_tokens_to_ids(token) for token in dict.fromkeys(tokens)]

    def _after_mark(self, *messages: dict[str, Any]) -> str:
        """What follows an answer to a question. Some templates insist on a system message."""
        for start in ([], [{"role": "system", "content": "."}]):
            try:
                _, mark, rest = self.apply([*start, _QUESTION, *messages]).partition(MARK)
            except InvalidRecord:
                continue
            if mark:
                return rest
        return ""

    def _specials(self, text: str) -> list[str]:
        added = self.library.added_tokens_decoder
        ids = self.library.encode(text, add_special_tokens=False)
        return [
            added[each].content for each in ids if each in added and added[each].content.strip()
        ]

    def _opening_special(self, text: str) -> str | None:
        return next((each for each in self._specials(text)[:1] if text.startswith(each)), None)


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"content": [{"type": "text", "text": message["content"] or ""}]}


def _respelled(message: dict[str, Any], as_text: bool, no_content: str | None) -> dict[str, Any]:
    def spelled(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    if not message.get("tool_calls"):
        return message
    calls = [spelled(call) for call in message["tool_calls"]]
    return message | {"content": message["content"] or no_content, "tool_calls": calls}
