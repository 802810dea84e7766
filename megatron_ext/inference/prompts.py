"""Prompts, from the command line or a file, and their tokens."""

import json
import re
from dataclasses import dataclass
from typing import Any

from megatron_ext.chat.template import ChatTemplate, is_conversation
from megatron_ext.errors import UsageError
from megatron_ext.files.text import json_lines, numbered_lines, read_text
from megatron_ext.inference.model import LanguageModel
from megatron_ext.inference.options import PromptOptions

_MOST_PROBLEMS = 10
_JSON_OBJECT = re.compile(r'\s*\{\s*"')


@dataclass(frozen=True)
class Prompt:
    place: str
    record: dict[str, Any]
    """Has "prompt" or "messages". All of it is repeated in the result."""


def read_prompts(options: PromptOptions) -> list[Prompt]:
    if (path := options.prompts_file) is None:
        return [Prompt("--prompt", {"prompt": options.prompt})]
    text = read_text(path)
    is_named_text = path.lower().endswith(".txt")
    if path.lower().endswith((".jsonl", ".json", ".ndjson")) or (
        _JSON_OBJECT.match(text) and not is_named_text
    ):
        prompts = [_from_json(place, value) for place, value in json_lines(path, text)]
    else:
        prompts = [
            Prompt(f"{path}, line {n}", {"prompt": line}) for n, line in numbered_lines(text)
        ]
    if not prompts:
        raise UsageError(f"{path} holds no prompts.")
    return prompts


def _from_json(place: str, value: Any) -> Prompt:
    record = value if isinstance(value, dict) else {"prompt": value}
    if "messages" in record and not is_conversation(record["messages"]):
        raise UsageError(f'{place}: "messages" must be a list of {{"role": ..., "content": ...}}.')
    if "messages" not in record and not isinstance(record.get("prompt"), str):
        raise UsageError(f'{place}: expected an object with a "prompt" string, or "messages".')
    return Prompt(place, record)


def encode_prompts(
    prompts: list[Prompt], model: LanguageModel, options: PromptOptions, new_tokens: int
) -> list[list[int]]:
    """Fails before anything is generated if some prompt leaves no room."""
    chats = options.chat or options.system is not None or options.chat_template
    if chats or any("messages" in prompt.record for prompt in prompts):
        template = ChatTemplate(model.tokenizer, options.chat_template or model.chat_template)

    def encode(prompt: Prompt) -> list[int]:
        record = prompt.record
        if not chats and "messages" not in record:
            tokens = model.encode(record["prompt"], prompt.place)
            if tokens and model.tokenizer.appends_eod():
                tokens.pop()
            # A document starts after the end of another.
            return tokens or [token for token in [model.tokenizer.eod] if token is not None]
        messages = record.get("messages") or [{"role": "user", "content": record["prompt"]}]
        if options.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": options.system}, *messages]
        try:
            json.dumps(messages, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"{prompt.place} is not valid Unicode.") from error
        return template.encode(messages, prompt.place)

    encoded = [encode(prompt) for prompt in prompts]
    problems = [
        f"{prompt.place}: its {len(tokens)} tokens and {new_tokens} new ones are above "
        f"{model.describe_limit()}"
        if tokens
        else f"{prompt.place} has no tokens."
        for prompt, tokens in zip(prompts, encoded, strict=True)
        if not tokens or len(tokens) + new_tokens - 1 > model.max_length
    ]
    if problems:
        raise UsageError(*problems[:_MOST_PROBLEMS])
    return encoded
