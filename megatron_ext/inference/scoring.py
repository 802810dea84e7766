"""How likely a model finds tokens that are given, one by one."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from megatron_ext.inference.decoding.ensemble import Ensemble
from megatron_ext.inference.model import LanguageModel

Pair = tuple[list[int], list[int]]
"""A context and its continuation. Neither is empty."""


@dataclass(frozen=True)
class TokenScore:
    log_probability: float
    is_greedy: bool
    """Whether no other token was likelier."""
    top: list[tuple[int, float]]
    """The likeliest tokens in its place, with their log-probabilities."""


def scores_of(logits: Tensor, tokens: Sequence[int], top_count: int = 0) -> list[TokenScore]:
    """`logits` has a row for each token."""
    log_probabilities = logits.log_softmax(dim=1)
    own = log_probabilities.gather(1, torch.tensor(tokens, device=logits.device)[:, None])
    best = log_probabilities.topk(min(max(1, top_count), logits.shape[1]))
    rows = zip(own[:, 0].tolist(), best.indices.tolist(), best.values.tolist(), strict=True)
    return [
        TokenScore(score, score >= values[0], list(zip(ids, values, strict=True))[:top_count])
        for score, ids, values in rows
    ]


def score_states(
    model: LanguageModel | Ensemble, states: list[Tensor], tokens: list[int], top_count: int = 0
) -> list[TokenScore]:
    """`states` has each member's `[tokens, hidden size]` states, from which `tokens` follow."""
    ensemble = model if isinstance(model, Ensemble) else Ensemble(model)
    scores = []
    for part in ensemble.main.pieces(len(tokens)):
        pairs = zip(ensemble.models, states, strict=True)
        logits = [member.project(hidden[part, None])[:, 0] for member, hidden in pairs]
        scores += scores_of(ensemble.combine(logits), tokens[part], top_count)
    return scores


@torch.no_grad()
def score_continuations(
    ensemble: Ensemble,
    pairs: Sequence[Pair],
    batch_size: int,
    advance: Callable[[int], None] = lambda pairs_done: None,
) -> list[list[TokenScore]]:
    """Those of each continuation's tokens. Choices that differ only in their last share a row."""
    by_input: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for number, (context, continuation) in enumerate(pairs):
        by_input[(*context, *continuation[:-1])].append(number)
    scores: list[list[TokenScore]] = [[] for _ in pairs]
    longest_first = sorted(by_input, key=len, reverse=True)  # Little padding, and an early failure.
    with ensemble.evaluating():
        for batch in itertools.batched(longest_first, batch_size):
            tokens = pad_sequence([torch.tensor(row) for row in batch], batch_first=True)
            states = [model.hidden(tokens.to(model.device)) for model in ensemble.models]
            numbers: list[int] = []
            rows: list[int] = []
            places: list[int] = []
            for row, inputs in enumerate(batch):
                for number in by_input[inputs]:
                    count = len(pairs[number][1])
                    numbers.append(number)
                    rows += [row] * count
                    places += range(len(inputs) - count, len(inputs))
            labels = [token for number in numbers for token in pairs[number][1]]
            found = iter(score_states(ensemble, [each[places, rows] for each in states], labels))
            for number in numbers:
                scores[number] = list(itertools.islice(found, len(pairs[number][1])))
            advance(len(numbers))
    return scores
