"""From prompts to rollouts with their rewards. Each replica does a share, and gets the whole."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megatron_ext.errors import RunFailure, RunStopped
from megatron_ext.features.alignment.online.rewards import Answer, Source, weighted_sum
from megatron_ext.features.alignment.online.rollouts import Rollout, Sampler
from megatron_ext.features.alignment.packing import Packed

if TYPE_CHECKING:
    from megatron_ext.data.tokenizers.base import Tokenizer
    from megatron_ext.features.alignment.splits import Rows

Measure = Callable[[list[Rollout]], None]
"""Adds to the rollouts' `per_token`."""


@dataclass
class Collected:
    rollout: Rollout
    answer: Answer
    rewards: dict[str, Any]
    """Each source's, by its name."""


@dataclass
class Collector:
    sampler: Sampler
    sources: Sequence[Source]
    weights: Sequence[float]
    tokenizer: Tokenizer
    most_tokens: int

    def __call__(
        self, rows: Rows, indices: list[int], count: int, key: list[int], measure: Measure
    ) -> list[Collected]:
        """`count` rollouts for each of these rows. `key` seeds them, whatever the layout."""
        seeds = np.random.default_rng(key).integers(2**63, size=(len(indices), count)).tolist()
        replicas = parallel_state.get_data_parallel_group()
        share = np.array_split(np.arange(len(indices)), replicas.size())[replicas.rank()]
        mine: list[Collected] | RunFailure = []
        try:
            if len(share):
                chosen = [indices[place] for place in share]
                mine = self._collect(rows, chosen, [seeds[place] for place in share], measure)
        except RunFailure as failure:
            mine = failure
        return _gathered(mine)

    def _collect(
        self, rows: Rows, indices: list[int], seeds: list[list[int]], measure: Measure
    ) -> list[Collected]:
        prompts = [rows.examples(index)[0].tokens.tolist() for index in indices]
        groups = self.sampler(prompts, seeds)
        self._require_sound(groups, seeds)
        rollouts, answers = [], []
        for index, prompt, group in zip(indices, prompts, groups, strict=True):
            row = rows.extra(index)
            place = f"{rows.path(index)}, {row['place']}"
            for tokens in map(list, group):
                rollouts.append(Rollout(prompt, tokens))
                answers.append(Answer(row, place, self._text(prompt, tokens), tokens))
        measure(rollouts)

        by_source = {each.name: each(answers) for each in self.sources if each.is_sharded}
        if parallel_state.get_tensor_model_parallel_rank() > 0:
            return []  # A function need not give the same twice, so one rank speaks for its group.
        by_source |= {each.name: each(answers) for each in self.sources if not each.is_sharded}
        collected = []
        for number, (rollout, answer) in enumerate(zip(rollouts, answers, strict=True)):
            rewards = {each.name: by_source[each.name][number] for each in self.sources}
            rollout.reward = weighted_sum(answer, rewards, self.weights)
            collected.append(Collected(rollout, answer, rewards))
        return collected

    def _require_sound(self, groups: list[list[list[int]]], seeds: list[list[int]]) -> None:
        if [len(group) for group in groups] != [len(each) for each in seeds]:
            raise RunFailure("the sampler must give one answer for each seed of each prompt.")
        for tokens in itertools.chain(*groups):
            fits = 0 < len(tokens) <= self.most_tokens
            if not (fits and 0 <= min(tokens) <= max(tokens) < self.tokenizer.vocab_size):
                raise RunFailure(f"an answer needs 1 to {self.most_tokens} of the tokenizer's ids.")

    def _text(self, prompt: list[int], answer: list[int]) -> str:
        """Decoded alone, an answer would lose its leading space to some tokenizers."""
        before = self.tokenizer.detokenize(prompt, skip_special_tokens=True)
        return self.tokenizer.detokenize(prompt + answer, skip_special_tokens=True)[len(before) :]


def _gathered(mine: list[Collected] | RunFailure) -> list[Collected]:
    """In the replicas' order. A failure on any rank stops them all."""
    replica = parallel_state.get_data_parallel_rank()
    shares: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(
        shares, (replica, mine.problems if isinstance(mine, RunFailure) else mine)
    )
    ordered = [share for _, share in sorted(shares, key=lambda each: each[0])]
    for share in ordered:
        if isinstance(share, tuple):
            raise RunStopped(*share)
    return list(itertools.chain(*ordered))


@torch.no_grad()
def record(
    rollouts: list[Rollout], name: str, size: int, compute: Callable[[Packed], Tensor]
) -> None:
    """Add one of the `per_token` values, in micro-batches of `size`."""
    for batch in itertools.batched(rollouts, size):
        packed = Packed.answers_of([each.example for each in batch])
        values = compute(packed).cpu().split(packed.counts)
        for rollout, own in zip(batch, values, strict=True):
            rollout.per_token[name] = own.numpy().copy()
