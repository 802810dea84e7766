"""From prompts' tokens to their continuations' text."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from megatron_ext.arguments.inference_options import DecodingOptions
from megatron_ext.data.tokenizers.chat import end_tokens
from megatron_ext.errors import UsageError
from megatron_ext.inference.cache import stepping
from megatron_ext.inference.model import LanguageModel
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
        self.model, self.options, self.tally = model, options, Tally()
        self.ends = end_tokens(model.tokenizer)

    @torch.no_grad()
    def __call__(self, prompts: Sequence[list[int]]) -> list[list[Continuation]]:
        model, options = self.model, self.options
        stops = self._has_stop_string if options.stop else None
        with stepping(model.gpt) as stepper:
            if options.speculative:
                run = functools.partial(speculate, model, stepper)
                limits = (options.max_new_tokens, self.ends, stops, self.tally)
                found = [[Hypothesis(run(prompt, *limits))] for prompt in prompts]
            else:
                found = search(model, stepper, prompts, options, self.ends, stops)
        return [
            [self._as_text(prompt, hypothesis) for hypothesis in best]
            for prompt, best in zip(prompts, found, strict=True)
        ]

    def _has_stop_string(self, tokens: list[int]) -> bool:
        assert self.options.stop
        # No token is shorter than a byte. The one before them decides about a leading space.
        reach = 1 + max(len(stop.encode()) for stop in self.options.stop)
        tail = self._decode(tokens[-reach:])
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
