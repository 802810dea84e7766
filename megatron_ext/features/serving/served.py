"""The model as clients see it: from a request's body to the continuations that it asks for."""

import itertools
import secrets
from collections.abc import Iterator
from typing import Any

from megatron_ext.chat.rows import read_messages
from megatron_ext.chat.template import ChatTemplate, start_token
from megatron_ext.errors import UsageError
from megatron_ext.features.serving.choices import Choice, Json
from megatron_ext.features.serving.options import ServeOptions
from megatron_ext.features.serving.schemas import Chat, Completion, Generation, Refusal
from megatron_ext.features.serving.text import Answer, Decoder
from megatron_ext.files.records import InvalidRecord
from megatron_ext.inference.decoding.requests import Request
from megatron_ext.inference.generation import ends_of, seeds_from
from megatron_ext.inference.model import LanguageModel

_LONGEST_DEFAULT = 4096  # The cache has this many places for each continuation that runs.


class ServedModel:
    def __init__(self, model: LanguageModel, name: str, options: ServeOptions) -> None:
        self.model = model
        self.name = name
        self.capacity = options.batch_size + options.max_waiting
        self.max_length = options.max_length or min(model.max_length, _LONGEST_DEFAULT)
        if self.max_length > model.max_length:
            raise UsageError(f"--max-length {self.max_length} is above {model.describe_limit()}")
        self.ends = ends_of(model)
        self.template: ChatTemplate | None = None
        try:
            self.template = ChatTemplate(
                model.tokenizer, options.chat_template or model.chat_template
            )
        except UsageError as error:
            if options.chat_template:
                raise
            self.why_no_chat = " ".join(error.problems)

    def completions(self, body: Completion) -> list[Choice]:
        self._check_count(len(body.prompts) * body.n)
        choices: list[Choice] = []
        for prompt in body.prompts:
            is_text = isinstance(prompt, str)
            tokens = self.model.encode_start(prompt, "prompt") if is_text else self.known(prompt)
            for request, answer in self._continuations(body, tokens, body.max_tokens, self.ends):
                request.top_count = body.logprobs
                request.scores_prompt = body.echo and body.logprobs is not None
                choice = Choice(len(choices), request, answer, only_echoes=body.max_tokens == 0)
                if body.echo:
                    choice.echo = prompt if is_text else self.decode(tokens)
                choices.append(choice)
        return choices

    def chats(self, body: Chat) -> list[Choice]:
        if self.template is None:
            raise Refusal(400, self.why_no_chat)
        if body.top_logprobs and not body.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs.", "top_logprobs")
        self._check_count(body.n)
        unread: set[str] = set()
        try:
            messages = read_messages(body.messages, unread)
        except InvalidRecord as error:
            raise Refusal(400, f"messages: {error}", "messages") from error
        if unread:
            raise Refusal(400, "messages: only text is read, and only the usual roles.", "messages")
        tokens = self.template.encode(messages, "messages", None, body.chat_template_kwargs)
        limit = body.max_completion_tokens or body.max_tokens
        ends = self.ends + self.template.stop_tokens()
        choices: list[Choice] = []
        for request, answer in self._continuations(body, tokens, limit, ends):
            request.top_count = body.top_logprobs if body.logprobs else None
            choices.append(Choice(len(choices), request, answer))
        return choices

    def _check_count(self, count: int) -> None:
        if count > self.capacity:
            raise Refusal(400, f"{count} continuations are above the limit of {self.capacity}.")

    def _continuations(
        self, body: Generation, tokens: list[int], limit: int | None, ends: list[int]
    ) -> Iterator[tuple[Request, Answer]]:
        if not tokens:
            raise Refusal(400, "the prompt has no tokens.")
        room = self.max_length + 1 - len(tokens)  # The last new token is never an input.
        if room < (limit or 1):
            raise Refusal(
                400,
                f"the prompt's {len(tokens)} tokens and {limit or 1} new ones are above the limit "
                f"of {self.max_length}.",
            )
        if limit is None:
            limit = min(room, body.usual_max_tokens or room)
        seeds = seeds_from(secrets.randbits(63) if body.seed is None else body.seed)
        for seed in itertools.islice(seeds, body.n):
            request = Request(tokens, max(1, limit), [seed], body.sampling())
            yield request, Answer(Decoder(self.model.tokenizer, tokens), ends, body.stops)

    def known(self, tokens: list[int]) -> list[int]:
        size = self.model.tokenizer.vocab_size
        if max(tokens, default=0) >= size:
            raise Refusal(400, f"the id {max(tokens)} is outside the vocabulary of {size}.")
        return tokens

    def decode(self, tokens: list[int]) -> str:
        return self.model.tokenizer.detokenize(tokens, skip_special_tokens=False)

    def tokenizer_info(self) -> Json:
        """lm-evaluation-harness reads these, and then needs no tokenizer of its own."""
        tokenizer = self.model.tokenizer
        ids: dict[str, Any] = {"eos_token": tokenizer.eod, "bos_token": start_token(tokenizer)}
        info = {key: None if ids[key] is None else self.decode([ids[key]]) for key in ids}
        template = self.template
        source = template and (template.template or template.library.get_chat_template())
        return info | {"chat_template": source}
