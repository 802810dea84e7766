"""Continuous batching: a finished row leaves at once, and a waiting prompt takes its place.

    engine.add(request)
    while not request.is_finished:
        engine.step()

Requests can be added between any two steps. Ranks that share a model must add the same requests
before the same steps. They then have the same logits, and so decide alike.
"""

from collections import defaultdict, deque

import torch
from torch import Tensor

from megatron_ext.chat.template import common_length
from megatron_ext.compat import devices
from megatron_ext.inference.decoding.cache import Cache, Stepper
from megatron_ext.inference.decoding.ensemble import Ensemble, Member
from megatron_ext.inference.decoding.requests import Request, Row, StopCheck
from megatron_ext.inference.decoding.sampling import choose
from megatron_ext.inference.decoding.slots import Arrival, Slots
from megatron_ext.inference.model import LanguageModel
from megatron_ext.inference.options import SamplingOptions
from megatron_ext.inference.scoring import score_states, scores_of

_PROMPT_TOKENS_IN_A_STEP = 1024  # This bounds the activations. A longer prompt still goes whole.
_LEAST_SHARED = 0.25  # Of a prompt. The rest needs masked attention, which is slower.


class Engine:
    def __init__(
        self,
        ensemble: Ensemble,
        options: SamplingOptions,
        end_tokens: list[int],
        stops: StopCheck | None,
        size: int,
    ) -> None:
        """For an ensemble that is `decoding`. `size` is the most rows that run at once."""
        self.ensemble = ensemble
        self.options = options
        self.end_tokens = end_tokens
        self.stops = stops
        self.size = size
        self.waiting: deque[Request] = deque()
        self.running: list[Row] = []
        self.batches = [_batch_for(member, size) for member in ensemble.members]

    def add(self, request: Request) -> None:
        if not request.prompt or request.limit < 1:
            raise ValueError("a request needs a prompt, and room for a token")
        if not 0 < len(request.seeds) <= self.size:
            raise ValueError(f"a request needs from 1 to {self.size} seeds")
        self.waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Its places are free at once."""
        if request in self.waiting:
            self.waiting.remove(request)
        for row in request.rows:
            row.is_finished = True
        self._release_finished()

    def drop_running(self) -> None:
        """After a step has failed. The requests that wait can still run."""
        self.running = []
        self.batches = [_batch_for(member, self.size) for member in self.ensemble.members]

    @torch.no_grad()
    def step(self) -> None:
        """Start the requests that have room, and give each row one more token."""
        arrivals = self._admit()
        if not arrivals and not self.running:
            return
        own_logits = [
            member.model.agreed_logits(batch.last_hidden(self.running, arrivals), member.linear)
            for member, batch in zip(self.ensemble.members, self.batches, strict=True)
        ]
        for request in arrivals:
            self.running += request.rows
        self._extend(self.ensemble.combine(own_logits))
        self._release_finished()

    def _extend(self, logits: Tensor) -> None:
        """Rows that have the same options choose together."""
        alike = defaultdict(list)
        for slot, row in enumerate(self.running):
            alike[id(row.options), row.top_count].append(slot)
        known = self.ensemble.main.tokenizer.vocab_size
        for (_, top_count), slots in alike.items():
            rows = [self.running[slot] for slot in slots]
            own = logits if len(alike) == 1 else logits[slots]
            scratch = own[:, :known] if top_count is None else own[:, :known].clone()
            chosen = choose(scratch, rows, rows[0].options or self.options, self.end_tokens)
            for row, token in zip(rows, chosen, strict=True):
                row.tokens.append(token)
                row.is_finished = self._has_finished(row)
            if top_count is not None:
                for row, score in zip(rows, scores_of(own, chosen, top_count), strict=True):
                    row.scores.append(score)

    def _release_finished(self) -> None:
        # From the end, so that the row that fills a gap is never a finished one.
        for slot in reversed(range(len(self.running))):
            if self.running[slot].is_finished:
                self.running[slot] = self.running[-1]
                self.running.pop()
                for batch in self.batches:
                    batch.free(slot)

    def _admit(self) -> list[Request]:
        arrivals: list[Request] = []
        room = self.size - len(self.running)
        tokens = 0
        while self.waiting and len(self.waiting[0].seeds) <= room:
            tokens += len(self.waiting[0].prompt)
            if arrivals and tokens > _PROMPT_TOKENS_IN_A_STEP:
                break
            request = self.waiting.popleft()
            for seed in request.seeds:
                random = torch.Generator(self.ensemble.main.device).manual_seed(seed)
                row = Row(request.prompt, request.limit, random)
                row.options, row.top_count = request.options, request.top_count
                request.rows.append(row)
            room -= len(request.rows)
            arrivals.append(request)
        return arrivals

    def _has_finished(self, row: Row) -> bool:
        if len(row.tokens) >= row.limit or row.tokens[-1] in self.end_tokens:
            return True
        return self.stops is not None and self.stops(row.tokens)


def _batch_for(member: Member, size: int) -> "_Together | _Apart":
    if member.stepper and not member.model.retriever:
        return _Together(member.model, member.stepper, size)
    return _Apart(member.model, member.stepper)


def _score_prompt(model: LanguageModel, request: Request, states: Tensor) -> None:
    """`states` are those of the whole prompt."""
    if request.scores_prompt and not request.prompt_scores:
        tokens = request.prompt[1:]
        request.prompt_scores = score_states(model, [states[:-1]], tokens, request.top_count or 0)


class _Together:
    """All rows in one forward pass."""

    def __init__(self, model: LanguageModel, stepper: Stepper, size: int) -> None:
        self.model = model
        self.stepper = stepper
        self.slots = Slots(size, model.device)
        self.free = self.slots.free
        self.can_share = not model.is_recurrent

    def last_hidden(self, running: list[Row], arrivals: list[Request]) -> Tensor:
        """`[rows, hidden size]`, for the running rows and then those of the arrivals."""
        tokens = [row.tokens[-1] for row in running]
        sizes = []
        spans = []
        before = running[-1].prompt if running else []
        for request in arrivals:
            prompt = request.prompt
            # A system message is computed once. The last token always is, for its logits.
            shared = common_length(before, prompt[:-1]) if self.can_share else 0
            if shared < _LEAST_SHARED * len(prompt) or request.scores_prompt:
                shared = 0
            spans.append(slice(len(tokens), len(tokens) + len(prompt) - shared))
            tokens += prompt[shared:]
            most = len(prompt) + request.limit
            sizes.append(Arrival(len(prompt), len(request.rows), most, shared))
            before = prompt
        last_places = self.slots.begin_step(sizes)
        device = self.slots.device
        ids = devices.send(torch.tensor([tokens]), device)
        with self.stepper.filling(self.slots):
            hidden = self.model.hidden(ids, self.slots.positions[None])[:, 0]
        for request, span in zip(arrivals, spans, strict=True):
            _score_prompt(self.model, request, hidden[span])
        return hidden[devices.send(torch.tensor(last_places), device)]


class _Apart:
    """A forward pass for each row: a model without a cache, or one that retrieves by chunks."""

    def __init__(self, model: LanguageModel, stepper: Stepper | None) -> None:
        self.model = model
        self.stepper = stepper
        self.caches: list[Cache] = []

    def free(self, slot: int) -> None:
        self.caches[slot] = self.caches[-1]
        self.caches.pop()

    def last_hidden(self, running: list[Row], arrivals: list[Request]) -> Tensor:
        pairs = zip(running, self.caches, strict=True)
        states = [self._run(row.prompt + row.tokens, cache)[-1].clone() for row, cache in pairs]
        for request in arrivals:
            cache = Cache(len(request.prompt) + request.limit)
            hidden = self._run(request.prompt, cache)
            _score_prompt(self.model, request, hidden)
            states += [hidden[-1].clone()] * len(request.rows)
            self.caches += [cache.repeated(1) for _ in request.rows]
        return torch.stack(states)

    def _run(self, text: list[int], cache: Cache) -> Tensor:
        """The states of the tokens that the cache lacked."""
        tokens = devices.send(torch.tensor([text]), self.model.device)
        if not self.stepper:
            return self.model.hidden(tokens)[:, 0]
        before, new = tokens.tensor_split([cache.length], dim=1)
        positions = torch.arange(cache.length, len(text), device=tokens.device)
        with self.stepper.continuing(cache, len(positions)):
            return self.model.hidden(new, positions[None], before)[:, 0]
