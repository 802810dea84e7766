"""From prompts' tokens to their continuations' text."""

import dataclasses
import itertools
from collections import abc, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from megatron_ext.chat.template import end_tokens
from megatron_ext.compat import devices
from megatron_ext.errors import UsageError
from megatron_ext.inference.decoding.beams import search
from megatron_ext.inference.decoding.cache import Stepper
from megatron_ext.inference.decoding.engine import Engine
from megatron_ext.inference.decoding.ensemble import Ensemble
from megatron_ext.inference.decoding.guided_beams import GuidedSearch
from megatron_ext.inference.decoding.phrases import Progress
from megatron_ext.inference.decoding.requests import Hypothesis, Request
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


def seeds_from(first: int) -> Iterator[int]:
    """One for each continuation."""
    return (each % 2**64 for each in itertools.count(first, _SEED_STRIDE))


def ends_of(model: LanguageModel) -> list[int]:
    return list(dict.fromkeys([*end_tokens(model.tokenizer), *model.turn_ends]))


class Generator:
    def __init__(self, model: LanguageModel | Ensemble, options: DecodingOptions) -> None:
        self.ensemble = model if isinstance(model, Ensemble) else Ensemble(model)
        model = self.ensemble.main
        if options.speculative and not model.gpt.config.mtp_num_layers:
            raise UsageError("--speculative drafts with MTP depths, and this model has none.")
        if options.speculative and not model.has_cache:
            raise UsageError("--speculative needs our own layers, and this model has others.")
        if options.speculative and model.is_recurrent:
            raise UsageError("--speculative must take tokens back, and a recurrent layer cannot.")
        self.model = model
        self.options = options
        self.tally = Tally()
        self.ends = ends_of(model)
        self.lead = model.encode("0", "a digit")
        self.stops = self._has_stop_string if options.stop else None
        self.seeds = seeds_from(options.seed)
        """They go on from call to call, so no call repeats another."""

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
        phrases: Sequence[Progress] | None = None,
    ) -> abc.Generator[list[Continuation]]:
        """Each result, once those before it are done. The model is busy until the last.

        `phrases` replaces `require`. A prompt whose phrases the search misses gets no result.
        """
        if not prompts:
            return
        options = self.options
        requests: deque[Request] = deque()
        limits = limits or [options.max_new_tokens] * len(prompts)
        phrases = phrases or [self.required(options.require or [], "--require")] * len(prompts)
        for prompt, limit, own in zip(prompts, limits, phrases, strict=True):
            room = self.model.max_length + 1 - len(prompt)
            seeds = list(itertools.islice(self.seeds, options.n_best))
            requests.append(Request(prompt, min(limit, room), seeds, phrases=own))
        batch_size = min(batch_size or len(prompts), len(prompts))
        if not self.ensemble.takes_batches:
            batch_size = 1
        with self.ensemble.decoding():
            results: Iterator[list[Hypothesis]]
            stepper = self.ensemble.members[0].stepper
            if stepper and options.speculative:
                results = (self._speculated(stepper, request) for request in requests)
            elif options.num_beam_groups > 1 or any(each.missing for each in phrases):
                results = map(GuidedSearch(self.ensemble, options, self.ends, self.stops), requests)
            elif options.num_beams > 1:
                results = self._searched(requests, batch_size)
            else:
                results = self._batched(requests, batch_size)
            for prompt, found in zip(prompts, results, strict=True):
                yield [self._as_text(prompt, hypothesis) for hypothesis in found]

    def required(self, texts: list[str], place: str) -> Progress:
        """Each phrase may stand as it is written, or after a space."""
        phrases = []
        for text in texts:
            ways = [text] if text[:1].isspace() else [text, f" {text}"]
            spellings = [tuple(self.model.encode_bare(way, place)) for way in ways]
            if not (text and all(spellings)):
                raise UsageError(f"{place}: the phrase {text!r} has no tokens.")
            has_stop = any(stop in text for stop in self.options.stop or [])
            if has_stop or set(spellings[0]) & set(self.ends):
                raise UsageError(f"{place}: the phrase {text!r} would end the text.")
            phrases.append(tuple(dict.fromkeys(spellings)))
        return Progress(tuple(phrases), self.options.require_in_order)

    def _batched(self, requests: deque[Request], batch_size: int) -> Iterator[list[Hypothesis]]:
        size = batch_size * self.options.n_best
        engine = Engine(self.ensemble, self.options, self.ends, self.stops, size)
        for request in requests:
            engine.add(request)
        while requests:
            request = requests.popleft()
            while not request.is_finished:
                engine.step()
            yield [Hypothesis(row.tokens) for row in request.rows]

    def _searched(self, requests: deque[Request], batch_size: int) -> Iterator[list[Hypothesis]]:
        # A batch of beams shares its limit, and its random numbers.
        size = 1 if self.options.samples else batch_size
        for limit, alike in itertools.groupby(requests, lambda request: request.limit):
            options = dataclasses.replace(self.options, max_new_tokens=limit)
            for batch in itertools.batched(alike, size):
                prompts = [request.prompt for request in batch]
                with devices.seeded(self.model.device, batch[0].seeds[0]):
                    found = search(self.ensemble, prompts, options, self.ends, self.stops)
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
