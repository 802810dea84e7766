"""One form of conversation, from a row of OpenAI's, ShareGPT's, Alpaca's or TRL's form."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from megatron_ext.chat.template import Messages
from megatron_ext.errors import UsageError
from megatron_ext.files.records import InvalidRecord

COLUMNS = (
    *("messages", "conversations", "prompt", "response", "completion"),
    *("instruction", "input", "output", "history", "system", "tools", "chat_template_kwargs"),
)
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Templates differ in which of these they read."""

_WEIGHT_KEYS = ("weight", "train", "training", "loss")  # OpenAI's, Axolotl's and ms-swift's.
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_OTHER_NAMES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "observation": "tool",
    "function": "tool",
}
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*['"](role|content)['"]\s*:""")
_SHAREGPT_AS_TEXT = re.compile(r"""\[?\s*\{\s*"from"\s*:\s*"\w+"\s*,\s*"value"\s*:""")
_PART_TYPE = re.compile("text|image|audio|video|file|reasoning|thinking")
_NEEDS = (
    'a row needs "messages", "conversations", "prompt" and "response" or "completion", or '
    '"instruction" and "output"'
)


@dataclass
class Conversation:
    messages: Messages
    """Each has a role and a text as its content. Tool calls have objects as their arguments."""
    trained: list[int]
    """The places of the answers that count."""
    tools: list[Any] | None = None
    switches: dict[str, Any] = field(default_factory=dict)
    """More variables for the template, such as `enable_thinking`."""
    is_pair: bool = False
    """Whether it was given as two texts, and so can do without a template."""
    separator: str = ""
    """What then stands between the two."""
    unread: set[str] = field(default_factory=set)
    """What the row holds beyond this, in the words of a note."""


def column_map(words: list[str] | None, keys: Sequence[str] = COLUMNS) -> dict[str, str]:
    """From the words of --data-columns: by a file's column, ours."""
    pairs = [word.partition("=") for word in words or []]
    for ours, _, theirs in pairs:
        if ours not in keys or not theirs:
            raise UsageError(
                f"--data-columns takes KEY=COLUMN, as in prompt=question, not {ours}={theirs}. "
                f"The keys are {', '.join(keys)}."
            )
    return {theirs: ours for ours, _, theirs in pairs}


def renamed(row: dict[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    """The row under our keys, without its empty cells."""
    if absent := [name for name in columns if name not in row]:
        raise InvalidRecord(
            f"--data-columns names {absent[0]!r}, which is not among {listed_keys(row)}."
        )
    left = {key: value for key, value in row.items() if key not in columns}
    left |= {ours: row[theirs] for theirs, ours in columns.items()}
    return {key: value for key, value in left.items() if value is not None}


def messages_or_text(value: Any, key: str) -> Any:
    """A table's cell holds messages as JSON."""
    forms = (_MESSAGES_AS_TEXT, _SHAREGPT_AS_TEXT)
    is_json = isinstance(value, str) and any(form.match(value) for form in forms)
    return _parsed(value, f'"{key}"') if is_json else value


def read_row(row: dict[str, Any], columns: Mapping[str, str] = {}) -> Conversation:
    left = renamed(row, columns)
    unread: set[str] = set()
    context, answers, is_pair = _take_messages(left, row)
    if system := left.pop("system", None):
        context = [{"role": "system", "content": system}, *context]
        is_pair = False
    given = [*context, *answers]
    messages = read_messages(given, unread)
    if not any(message["role"] == "assistant" for message in messages[max(1, len(context)) :]):
        raise InvalidRecord('no message after the first has the role "assistant".')
    trained = [
        place
        for place in range(max(1, len(context)), len(messages))
        if messages[place]["role"] == "assistant" and _counts(given[place])
    ]
    for place, message in enumerate(messages):
        is_empty = not (message["content"].strip() or "tool_calls" in message)
        if is_empty and (place in trained or message["role"] == "user"):
            unread.add(f"have an empty {'answer' if place in trained else 'question'}")
    tools = _take(left, "tools", list) or None
    switches = _take(left, "chat_template_kwargs", dict)
    unread |= {f"have the key {key!r}, which is not read" for key in left if left[key] != ""}
    try:
        json.dumps([messages, tools], ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise InvalidRecord("it is not valid Unicode. Save it as UTF-8.") from None
    is_alpaca = "instruction" in {*row, *columns.values()} - left.keys()
    separator = "\n" if is_alpaca else ""
    return Conversation(
        messages, trained, tools, switches, is_pair and not tools, separator, unread
    )


def read_messages(given: Any, unread: set[str]) -> Messages:
    if not isinstance(given, list) or not given:
        raise InvalidRecord('"messages" must be a list of {"role": ..., "content": ...}.')
    return [_message(each, unread) for each in given]


def listed_keys(row: dict[str, Any]) -> str:
    return ", ".join(map(repr, list(row)[:8])) or "no keys"


def _take_messages(left: dict[str, Any], row: dict[str, Any]) -> tuple[list[Any], list[Any], bool]:
    """Those that are only context, the others, and whether the row is two plain texts."""
    for key in ("messages", "conversations"):
        if left.get(key):
            return [], _take(left, key, list), False
    for key in ("response", "completion"):
        if "prompt" in left and key in left:
            prompt, answer = left.pop("prompt"), left.pop(key)
            if isinstance(prompt, str) and _MESSAGES_AS_TEXT.match(prompt):  # In a table's cell.
                prompt, answer = _parsed(prompt, '"prompt"'), _parsed(answer, f'"{key}"')
            is_pair = not isinstance(prompt, list) and not isinstance(answer, list)
            return as_turns("user", prompt), as_turns("assistant", answer), is_pair
    if "instruction" in left and "output" in left:
        asked = [_text(left.pop(key, ""), set()) for key in ("instruction", "input")]
        exchanges = [
            *_take(left, "history", list),
            ["\n".join(filter(None, asked)), left["output"]],
        ]
        del left["output"]
        if not all(isinstance(each, list) and len(each) == 2 for each in exchanges):
            raise InvalidRecord('"history" must be a list of [question, answer].')
        turns = [
            {"role": role, "content": content}
            for exchange in exchanges
            for role, content in zip(("user", "assistant"), exchange, strict=True)
        ]
        return [], turns, len(turns) == 2
    raise InvalidRecord(f"{_NEEDS}. It has {listed_keys(row)}; --data-columns maps other names.")


def as_turns(role: str, value: Any) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _take(left: dict[str, Any], key: str, kind: type) -> Any:
    """A table's cell holds a list or an object as JSON."""
    value = _parsed(left.pop(key, None) or kind(), f'"{key}"')
    if not isinstance(value, kind):
        raise InvalidRecord(f'"{key}" must be {"a list" if kind is list else "an object"}.')
    return value


def _parsed(value: Any, name: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise InvalidRecord(f"{name} is a text that is not JSON: {value[:40]!r}.") from None


def _counts(message: dict[str, Any]) -> bool:
    weights = {key: message[key] for key in _WEIGHT_KEYS if message.get(key) is not None}
    for key, weight in weights.items():
        if weight not in (0, 1):
            raise InvalidRecord(f'a message has "{key}": {weight!r}. Only 0 and 1 have a meaning.')
    return all(weights.values())


def _message(given: Any, unread: set[str]) -> dict[str, Any]:
    if not isinstance(given, dict) or not isinstance(given.get("role", given.get("from")), str):
        raise InvalidRecord('each message needs "role" and "content", or "from" and "value".')
    message = {key: value for key, value in given.items() if value is not None}
    message = {key: value for key, value in message.items() if key not in _WEIGHT_KEYS}
    if "role" not in message:
        message = _from_sharegpt(message)
    # A template would write "Assistant" as it is, which is no role that the model knows.
    role = message["role"].strip().casefold()
    if (role := _OTHER_NAMES.get(role, role)) in _ROLES:
        message["role"] = role
    else:
        unread.add(f"have the unusual role {message['role']!r}, which gets no loss")
    if calls := _take(message, "tool_calls", list) or _older_call(message):
        message["tool_calls"] = [_tool_call(call) for call in calls]
    content = message.get("content")
    if message["role"] == "tool" and isinstance(content, dict | list) and not _is_parts(content):
        message["content"] = json.dumps(content, ensure_ascii=False)
    elif _is_parts(content):
        message |= _with_reasoning_apart(content)
    if thought := next(filter(None, map(message.get, REASONING_KEYS)), None):
        message |= dict.fromkeys(REASONING_KEYS, _text(thought, unread))
    if "content" not in message and not (calls or thought):
        raise InvalidRecord(f'a message of the role {message["role"]!r} has no "content".')
    message["content"] = _text(message.get("content", ""), unread)
    return message


def _from_sharegpt(message: dict[str, Any]) -> dict[str, Any]:
    role = message.pop("from").strip().casefold()
    if role == "function_call":
        calls = _parsed(message.pop("value", None), "a function_call")
        calls = calls if isinstance(calls, list) else [calls]
        return message | {"role": "assistant", "tool_calls": calls}
    if "value" in message:
        message["content"] = message.pop("value")
    return message | {"role": role}


def _older_call(message: dict[str, Any]) -> list[Any]:
    return [message.pop("function_call")] if "function_call" in message else []


def _tool_call(call: Any) -> dict[str, Any]:
    """In transformers' form. OpenAI's has the arguments as a text."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InvalidRecord('each tool call needs a "function" with a "name".')
    arguments = _parsed(function.get("arguments") or {}, 'a tool call\'s "arguments"')
    outer = call if "function" in call else {}
    return {"type": "function"} | outer | {"function": function | {"arguments": arguments}}


def _is_parts(content: Any) -> bool:
    def is_part(part: Any) -> bool:
        return isinstance(part, dict) and bool(_PART_TYPE.search(str(part.get("type"))))

    return isinstance(content, list) and bool(content) and all(map(is_part, content))


def _with_reasoning_apart(parts: Any) -> dict[str, Any]:
    thoughts = [part for part in parts if part["type"] in REASONING_KEYS]
    if not thoughts:
        return {}
    thought = "".join(str(part.get("text") or part.get(part["type"], "")) for part in thoughts)
    return {REASONING_KEYS[0]: thought, "content": [p for p in parts if p not in thoughts] or ""}


def _text(content: Any, unread: set[str]) -> str:
    if isinstance(content, str):
        return content
    if type(content) is int:  # As a table gives an answer such as 42.
        return str(content)
    if not _is_parts(content):
        raise InvalidRecord(f"a message's content is {str(content)[:40]}, not text or its parts.")
    texts = [part["text"] for part in content if isinstance(part.get("text"), str)]
    if len(texts) < len(content):
        unread.add("have content that is not text, such as an image, which is left out")
    return "".join(texts)
