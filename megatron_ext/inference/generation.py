"""From prompts' tokens to their continuations' text."""

import dataclasses
import itertools
from collections import abc, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Literal

import torch

from megatron_ext.chat.template import end_tokens
from megatron_ext.compat import devices
from megatron_ext.errors import UsageError
from megatron_ext.inference.decoding.beams import Hypothesis, search
from megatron_ext.inference.decoding.cache import Stepper, stepping
from megatron_ext.inference.decoding.engine import Engine
from megatron_ext.inference.decoding.requests import Request
from megatron_ext.inference.decoding.speculation import Tally, speculate
from megatron_ext.inference.model import LanguageModel
from megatron_ext.inference.options import DecodingOptions

# Odd and large, so that runs whose seeds are close share no stream of random numbers.
_SEED_STRIDE = 0x9E3779B97F4A7C15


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
        self.ends = list(dict.fromkeys([*end_tokens(model.tokenizer), *model.turn_ends]))
        self.lead = model.encode("0", "a digit")
        self.stops = self._has_stop_string if options.stop else None
        self.seeds = (each % 2**64 for each in itertools.count(options.seed, _SEED_STRIDE))
        """One for each continuation. They go on from call to call, so no call repeats another."""

    def __call__(
        self,
        prompts: Sequence[list[int]],
        batch_size: int | None = None,
        limits: Sequence[int] | None = None,
    ) -> list[list[Continuation]]:
        """The `n_best` continuations of each prompt.

        `batch_size` prompts run at once, by default all. `limits` replaces `max_new_tokens`.
        """
        return list(self.stream(prompts, batch_size, limits))

    def stream(
        self,
        prompts: Sequence[list[int]],
        batch_size: int | None = None,
        limits: Sequence[int] | None = None,
    ) -> abc.Generator[list[Continuation]]:
        """Each result, once those before it are done. The model is busy until the last."""
        if not prompts:
            return
        options = self.options
        requests: deque[Request] = deque()
        limits = limits or [options.max_new_tokens] * len(prompts)
        for prompt, limit in zip(prompts, limits, strict=True):
            room = self.model.max_length + 1 - len(prompt)
            seeds = list(itertools.islice(self.seeds, options.n_best))
            requests.append(Request(prompt, min(limit, room), seeds))
        batch_size = min(batch_size or len(prompts), len(prompts))
        if self.model.retriever or not self.model.has_cache:
            batch_size = 1  # Such a model takes no padding, and has no slots.
        with self._decoding() as stepper:
            results: Iterator[list[Hypothesis]]
            if stepper and options.speculative:
                results = (self._speculated(stepper, request) for request in requests)
            elif options.num_beams > 1:
                results = self._searched(stepper, requests, batch_size)
            else:
                results = self._batched(stepper, requests, batch_size)
            for prompt, found in zip(prompts, results, strict=True):
                yield [self._as_text(prompt, hypothesis) for hypothesis in found]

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

    def _batched(
        self, stepper: Stepper | None, requests: deque[Request], batch_size: int
    ) -> Iterator[list[Hypothesis]]:
        size = batch_size * self.options.n_best
        engine = Engine(self.model, stepper, self.options, self.ends, self.stops, size)
        for request in requests:
            engine.add(request)
        while requests:
            request = requests.popleft()
            while not request.is_finished:
                engine.step()
            yield [Hypothesis(row.tokens) for row in request.rows]

    def _searched(
        self, stepper: Stepper | None, requests: deque[Request], batch_size: int
    ) -> Iterator[list[Hypothesis]]:
        # A batch of beams shares its limit, and its random numbers.
        size = 1 if self.options.samples else batch_size
        for limit, alike in itertools.groupby(requests, lambda request: request.limit):
            options = dataclasses.replace(self.options, max_new_tokens=limit)
            for batch in itertools.batched(alike, size):
                prompts = [request.prompt for request in batch]
                with devices.seeded(self.model.device, batch[0].seeds[0]):
                    found = search(self.model, stepper, prompts, options, self.ends, self.stops)
                yield from found

    @torch.no_grad()
    def _speculated(self, stepper: Stepper, request: Request) -> list[Hypothesis]:
        tokens = speculate(
            self.model, stepper, request.prompt, request.limit, self.ends, self.stops, self.tally
        )
        return [Hypothesis(tokens)]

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
