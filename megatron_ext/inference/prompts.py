"""Prompts, from the command line or a file, and their tokens.

A file is JSONL, or plain text with one prompt on each line.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from megatron_ext.chat.rows import read_messages
from megatron_ext.chat.template import ChatTemplate, Messages
from megatron_ext.errors import UsageError
from megatron_ext.files.compression import format_suffix
from megatron_ext.files.data_files import read_data
from megatron_ext.files.records import (
    JSON_OPENING,
    JSONL_SUFFIXES,
    MARKDOWN_FENCE,
    InvalidRecord,
    json_lines,
    numbered_lines,
)
from megatron_ext.inference.model import LanguageModel
from megatron_ext.inference.options import PromptOptions

_MOST_PROBLEMS = 10
_HEADER = re.compile(r'(.*[\t,;])?"?prompts?"?([\t,;].*)?', re.IGNORECASE)


@dataclass(frozen=True)
class Prompt:
    place: str
    record: dict[str, Any]
    """The record has "prompt" or "messages". All of it is repeated in the result."""

    def strings(self, key: str) -> list[str]:
        """A field that may be absent, one string or a list of them."""
        value = self.record.get(key)
        values = [] if value is None else value if isinstance(value, list) else [value]
        if not all(isinstance(each, str) for each in values):
            raise UsageError(f'{self.place}: "{key}" must be a string, or a list of strings.')
        return values


def read_prompts(options: PromptOptions) -> list[Prompt]:
    path = options.prompts_file
    if path is None:
        return [Prompt("--prompt", {"prompt": options.prompt})]
    text = read_data(path)
    if (options.prompts_format or _evident_format(path, text)) == "jsonl":
        prompts = [_from_json(place, value) for place, value in json_lines(path, text)]
    else:
        prompts = [
            Prompt(f"{path}, line {n}", {"prompt": line}) for n, line in numbered_lines(text)
        ]
    if not prompts:
        raise UsageError(f"{path} holds no prompts.")
    return prompts


def _evident_format(path: str, text: str) -> str:
    """Any line can be a prompt, so a wrong guess of plain text would never show."""
    suffix = format_suffix(path)
    if suffix in JSONL_SUFFIXES or (suffix != ".txt" and JSON_OPENING.match(text)):
        return "jsonl"
    as_it_is = "--prompts-format text to take each line as it is"
    if suffix in (".csv", ".tsv"):
        raise UsageError(f"{path} is named as a table. Convert it to JSONL, or pass {as_it_is}.")
    for index, (number, line) in enumerate(numbered_lines(text)):
        place = f"{path}, line {number}"
        if JSON_OPENING.match(line):
            raise UsageError(
                f"{place} begins like JSON. Pass --prompts-format jsonl, or {as_it_is}."
            )
        if MARKDOWN_FENCE.fullmatch(line):
            raise UsageError(f"{place} is a Markdown fence. Remove it, or pass {as_it_is}.")
        if index == 0 and _HEADER.fullmatch(line.strip()):
            raise UsageError(f"{place} looks like a header. Remove it, or pass {as_it_is}.")
    return "text"


def _from_json(place: str, value: Any) -> Prompt:
    record = value if isinstance(value, dict) else {"prompt": value}
    if "messages" in record:
        try:
            read_messages(record["messages"], set())
        except InvalidRecord as error:
            raise UsageError(f"{place}: {error}") from error
    if "messages" not in record and not isinstance(record.get("prompt"), str):
        raise UsageError(f'{place}: expected an object with a "prompt" string, or "messages".')
    return Prompt(place, record)


def encode_prompts(
    prompts: list[Prompt], model: LanguageModel, options: PromptOptions, new_tokens: int
) -> list[list[int]]:
    """Each prompt's tokens. One that leaves no room fails here, before anything is generated."""
    all_are_chats = options.chat or options.system is not None or options.chat_template
    if all_are_chats or any("messages" in prompt.record for prompt in prompts):
        template = ChatTemplate(model.tokenizer, options.chat_template or model.chat_template)
        model.turn_ends += template.stop_tokens()

    encoded = []
    problems = []
    for prompt in prompts:
        if all_are_chats or "messages" in prompt.record:
            extras = map(prompt.record.get, ("tools", "chat_template_kwargs"))
            tokens = template.encode(_messages(prompt, options.system), prompt.place, *extras)
        else:
            tokens = model.encode_start(prompt.record["prompt"], prompt.place)
        if not tokens:
            problems.append(f"{prompt.place} has no tokens.")
        elif len(tokens) + new_tokens - 1 > model.max_length:  # The last new one is never input.
            problems.append(
                f"{prompt.place}: its {len(tokens)} tokens and {new_tokens} new ones are above "
                f"{model.describe_limit()}"
            )
        encoded.append(tokens)
    if problems:
        raise UsageError(*problems[:_MOST_PROBLEMS])
    return encoded


def _messages(prompt: Prompt, system: str | None) -> Messages:
    record = prompt.record
    messages = record.get("messages") or [{"role": "user", "content": record["prompt"]}]
    messages = read_messages(messages, set())
    if system is not None and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    try:
        json.dumps(messages, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{prompt.place} is not valid Unicode.") from error
    return messages
