"""Beam search in groups that avoid each other, and with phrases that a text must hold.

Groups (arXiv 1610.02424) choose in turn. A token costs a group the diversity penalty for each beam
of an earlier group that has just taken it. The penalty steers that choice, and is in no score.

With phrases (arXiv 1804.06609), beams compete only with those that are as far from holding them
all. Each such bank gets its share of the places, the nearest first, so some beam always gains.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megatron_ext.inference.decoding.beam_steps import BeamSteps
from megatron_ext.inference.decoding.ensemble import Ensemble
from megatron_ext.inference.decoding.phrases import Progress
from megatron_ext.inference.decoding.requests import Hypothesis, Request, StopCheck
from megatron_ext.inference.decoding.sampling import penalize
from megatron_ext.inference.options import DecodingOptions


@dataclass(frozen=True)
class _Beam:
    prompt: list[int]
    tokens: list[int]
    log_probability: float
    progress: Progress


@dataclass
class _Group:
    live: list[_Beam]
    finished: list[_Beam] = field(default_factory=list)


@dataclass
class GuidedSearch:
    ensemble: Ensemble
    options: DecodingOptions
    end_tokens: list[int]
    stops: StopCheck | None

    @property
    def width(self) -> int:
        """Of a group."""
        return self.options.num_beams // self.options.num_beam_groups

    @torch.no_grad()
    def __call__(self, request: Request) -> list[Hypothesis]:
        """Up to `n_best` different continuations, the best first."""
        options = self.options
        steps = BeamSteps(self.ensemble, len(request.prompt) + request.limit, options.num_beams)
        start = _Beam(request.prompt, [], 0.0, request.phrases)
        groups = [_Group([start]) for _ in range(options.num_beam_groups)]
        while beams := [beam for group in groups for beam in group.live]:
            log_probabilities = self._log_probabilities(steps, beams)
            costs = torch.zeros_like(log_probabilities[0])
            shares = log_probabilities.split([len(group.live) for group in groups])
            for group, share in zip(groups, shares, strict=True):
                for token in self._advance(group, share, costs, request.limit):
                    costs[token] += options.diversity_penalty
        found = {tuple(beam.tokens): beam for group in groups for beam in group.finished}
        best = sorted(found.values(), key=self._score, reverse=True)[: options.n_best]
        return [Hypothesis(beam.tokens, self._score(beam)) for beam in best]

    def _log_probabilities(self, steps: BeamSteps, beams: list[_Beam]) -> Tensor:
        rows = [beam.prompt + beam.tokens for beam in beams]
        rows += rows[:1] * (self.options.num_beams - len(rows))  # The cache keeps its size.
        logits = steps.logits(torch.tensor(rows, device=self.ensemble.main.device))
        log_probabilities = logits[: len(beams)].log_softmax(dim=1)
        penalize(log_probabilities, beams, self.options, self.end_tokens)
        return log_probabilities.cpu()

    def _advance(
        self, group: _Group, log_probabilities: Tensor, costs: Tensor, limit: int
    ) -> list[int]:
        """Give a group its next beams. Returns the tokens that it has taken."""
        banks: dict[int, list[_Beam]] = defaultdict(list)
        ended = []
        complete = 0
        for beam in self._candidates(group.live, log_probabilities, costs):
            if not self._has_ended(beam, limit):
                banks[beam.progress.distance].append(beam)
            elif not beam.progress.missing and complete < self.width:
                ended.append(beam)  # As in any beam search, it must be among the step's best.
            complete += not beam.progress.missing
        turns = itertools.zip_longest(*(banks[distance] for distance in sorted(banks)))
        group.live = list(filter(None, itertools.chain.from_iterable(turns)))[: self.width]
        group.finished = sorted(group.finished + ended, key=self._score, reverse=True)[: self.width]
        if len(group.finished) == self.width:
            worst = self._score(group.finished[-1])
            if all(self._best_outcome(beam, limit) <= worst for beam in group.live):
                group.live = []
        return [beam.tokens[-1] for beam in group.live or ended]

    def _candidates(
        self, beams: list[_Beam], log_probabilities: Tensor, costs: Tensor
    ) -> list[_Beam]:
        """Each beam with each of its best tokens, and those that its phrases want, in order."""
        count = min(self.width + len(self.end_tokens), len(costs))
        best = (log_probabilities - costs).topk(count).indices.tolist()
        ranked = []
        for beam, row, own_best in zip(beams, log_probabilities, best, strict=True):
            tokens = sorted({*own_best, *beam.progress.wanted})
            choices = zip(tokens, row[tokens].tolist(), costs[tokens].tolist(), strict=True)
            for token, log_probability, cost in choices:
                total = beam.log_probability + log_probability
                if total > -torch.inf:
                    grown = _Beam(
                        beam.prompt, [*beam.tokens, token], total, beam.progress.after(token)
                    )
                    ranked.append((cost - total, grown))
        return [beam for _, beam in sorted(ranked, key=lambda pair: pair[0])]

    def _has_ended(self, beam: _Beam, limit: int) -> bool:
        if len(beam.tokens) == limit or beam.tokens[-1] in self.end_tokens:
            return True
        return self.stops is not None and self.stops(beam.tokens)

    def _score(self, beam: _Beam) -> float:
        return beam.log_probability / len(beam.tokens) ** self.options.length_penalty

    def _best_outcome(self, beam: _Beam, limit: int) -> float:
        """Its score if all further tokens were certain, at the length that suits it best."""
        length = limit if self.options.length_penalty > 0 else len(beam.tokens) + 1
        return beam.log_probability / length**self.options.length_penalty
