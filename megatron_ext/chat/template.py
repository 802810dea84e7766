"""Chat templates, and the tokens that end a text or a turn.

Training and generation both render through here, so a model is asked as it was taught.
"""

import json
from pathlib import Path
from typing import Any

from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.errors import UsageError
from megatron_ext.files.text import read_text

Messages = list[dict[str, Any]]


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


def is_conversation(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and isinstance(message.get("content"), str)
        for message in value
    )


def with_usual_roles(messages: Messages) -> Messages:
    """A template would write "Assistant" as it is, which is no role that the model knows."""

    def usual(role: str) -> str:
        plain = role.strip().casefold()
        return plain if plain in ("system", "user", "assistant", "tool") else role

    return [message | {"role": usual(message["role"])} for message in messages]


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

    def render(self, messages: Messages, place: str, asks_for_answer: bool = True) -> str:
        try:
            return self.library.apply_chat_template(
                messages,
                chat_template=self.template,
                tokenize=False,
                add_generation_prompt=asks_for_answer,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise UsageError(f"{place}: the chat template fails on it: {error}") from error

    def encode(self, messages: Messages, place: str) -> list[int]:
        return self.library.encode(self.render(messages, place), add_special_tokens=False)
