"""From prompts' tokens to their continuations' text."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Literal

import torch

from megatron_ext.chat.template import end_tokens
from megatron_ext.errors import UsageError
from megatron_ext.inference.cache import Stepper, stepping
from megatron_ext.inference.model import LanguageModel
from megatron_ext.inference.options import DecodingOptions
from megatron_ext.inference.search import Hypothesis, search
from megatron_ext.inference.speculation import Tally, speculate


@dataclass(frozen=True)
class Continuation:
    text: str
    tokens: list[int]
    finish_reason: Literal["length", "end", "stop"]
    score: float | None
    """A beam's log-probability, after the length penalty."""


class Generator:
    def __init__(self, model: LanguageModel, options: DecodingOptions) -> None:
        if options.speculative and not model.gpt.config.mtp_num_layers:
            raise UsageError("--speculative drafts with MTP depths, and this model has none.")
        if options.speculative and not model.has_cache:
            raise UsageError("--speculative needs our own layers, and this model has others.")
        self.model = model
        self.options = options
        self.tally = Tally()
        self.ends = end_tokens(model.tokenizer)
        self.lead = model.encode("0", "a digit")

    @torch.no_grad()
    def __call__(self, prompts: Sequence[list[int]]) -> list[list[Continuation]]:
        # A batch shares its limit, and padding would move the borders of retrieved chunks.
        batches: dict[tuple[int, int], list[int]] = {}
        for number, prompt in enumerate(prompts):
            limit = min(self.options.max_new_tokens, self.model.max_length + 1 - len(prompt))
            is_alone = self.model.retriever or self.options.speculative or not self.model.has_cache
            batches.setdefault((limit, number if is_alone else 0), []).append(number)
        found: dict[int, list[Hypothesis]] = {}
        with self._decoding() as stepper:
            for (limit, _), numbers in batches.items():
                results = self._continue(stepper, [prompts[n] for n in numbers], limit)
                found.update(zip(numbers, results, strict=True))
        return [
            [self._as_text(prompt, hypothesis) for hypothesis in found[number]]
            for number, prompt in enumerate(prompts)
        ]

    @contextmanager
    def _decoding(self) -> Iterator[Stepper | None]:
        gpt = self.model.gpt
        with ExitStack() as stack:
            stack.callback(gpt.train, gpt.training)  # A job's model goes on training afterwards.
            gpt.eval()
            yield (
                stack.enter_context(stepping(gpt, self.model.stand_ins))
                if self.model.has_cache
                else None
            )

    def _continue(
        self, stepper: Stepper | None, prompts: list[list[int]], limit: int
    ) -> list[list[Hypothesis]]:
        stops = self._has_stop_string if self.options.stop else None
        if stepper and self.options.speculative:
            tokens = speculate(self.model, stepper, prompts[0], limit, self.ends, stops, self.tally)
            return [[Hypothesis(tokens)]]
        options = dataclasses.replace(self.options, max_new_tokens=limit)
        return search(self.model, stepper, prompts, options, self.ends, stops)

    def _has_stop_string(self, tokens: list[int]) -> bool:
        assert self.options.stop
        # No token is shorter than a byte. Without one before them, a leading space can be lost.
        reach = max(len(stop.encode()) for stop in self.options.stop)
        tail = self._decode(self.lead + tokens[-reach:])[len(self._decode(self.lead)) :]
        return any(stop in tail for stop in self.options.stop)

    def _as_text(self, prompt: list[int], found: Hypothesis) -> Continuation:
        has_ended = found.tokens[-1] in self.ends
        # Decoded alone, a continuation would lose its leading space to some tokenizers.
        before = self._decode(prompt)
        whole = self._decode(prompt + found.tokens[: len(found.tokens) - has_ended])
        text = whole[len(before) :]
        if cuts := [text.index(stop) for stop in self.options.stop or [] if stop in text]:
            return Continuation(text[: min(cuts)], found.tokens, "stop", found.score)
        return Continuation(text, found.tokens, "end" if has_ended else "length", found.score)

    def _decode(self, tokens: list[int]) -> str:
        return self.model.tokenizer.detokenize(tokens, skip_special_tokens=False)
