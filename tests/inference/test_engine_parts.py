"""Slots, the choice of tokens and packed products, each against a formula or transformers."""

import math
import random

import pytest
import torch
import transformers

from megatron_ext.compat import devices
from megatron_ext.features.alignment.online.sampling import RolloutDecoding
from megatron_ext.inference.decoding import products
from megatron_ext.inference.decoding.requests import Row
from megatron_ext.inference.decoding.sampling import choose
from megatron_ext.inference.decoding.slots import Arrival, Slots
from megatron_ext.inference.options import DecodingOptions
from megatron_ext.kernels.causal import Scoring

CPU = torch.device("cpu")


@pytest.fixture(params=["cpu", "cuda"])
def either_branch(request, monkeypatch):
    monkeypatch.setattr(devices, "is_cuda", lambda device: request.param == "cuda")


def last_output(history, scoring):
    """`history` is `[tokens, 8, channels]`: four heads of queries, two of keys, two of values."""
    if scoring.window is not None:
        history = history[-scoring.window - 1 :]
    query, key, value = history.double().split([4, 2, 2], dim=1)
    scores = torch.einsum("hc,thc->ht", query[-1], key.repeat_interleave(2, dim=1)) * scoring.scale
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks[:, None]], dim=1)
    weights = scores.softmax(dim=1)[:, : len(history)]
    return torch.einsum("ht,thc->hc", weights, value.repeat_interleave(2, dim=1)).flatten().float()


@pytest.mark.parametrize("seed", range(3))
def test_rows_that_come_and_go_see_only_their_own_past(seed, either_branch, monkeypatch):
    def dirty(like, *shape):
        return like.new_full(shape, math.nan)

    monkeypatch.setattr(torch.Tensor, "new_empty", dirty)
    torch.manual_seed(seed)
    dice = random.Random(seed)
    layers = [Scoring(0.5), Scoring(0.5, window=3), Scoring(0.5, window=18, sinks=torch.randn(4))]
    slots = Slots(5, CPU)
    histories, limits = [], []
    for step in range(40):
        histories = [torch.cat([history, torch.randn(1, 8, 4)]) for history in histories]
        inputs = [history[-1:] for history in histories]
        positions = [len(history) - 1 for history in histories]
        arrivals = []
        while len(histories) < 5 and (not histories or dice.random() < 0.4):
            before = histories[-1] if histories else torch.empty(0, 8, 4)
            shared = dice.randint(0, len(before))
            inputs.append(torch.randn(dice.randint(1, 2 + step), 8, 4))
            prompt = torch.cat([before[:shared], inputs[-1]])
            rows = dice.randint(1, 5 - len(histories))
            arrivals.append(Arrival(len(prompt), rows, len(prompt) + dice.randint(0, 20), shared))
            positions += range(shared, len(prompt))
            histories += [prompt] * rows
            limits += [arrivals[-1].most] * rows
        last_places = slots.begin_step(arrivals)
        assert slots.positions.tolist() == positions
        for layer, scoring in enumerate(layers):
            output = slots.attend(layer, *torch.cat(inputs).split([4, 2, 2], dim=1), scoring)
            expected = torch.stack([last_output(history, scoring) for history in histories])
            torch.testing.assert_close(output[last_places], expected)
        for slot in reversed(range(len(histories))):
            if len(histories[slot]) == limits[slot] or dice.random() < 0.1:
                slots.free(slot)
                histories[slot], limits[slot] = histories[-1], limits[-1]
                del histories[-1], limits[-1]


def transformers_choice(logits, row, options, seed):
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(options.repetition_penalty),
        transformers.NoRepeatNGramLogitsProcessor(options.no_repeat_ngram_size),
        transformers.MinNewTokensLengthLogitsProcessor(len(row.prompt), options.min_new_tokens, 0),
        transformers.TemperatureLogitsWarper(options.temperature),
        transformers.TopKLogitsWarper(options.top_k),
        transformers.TopPLogitsWarper(options.top_p),
    ]
    text = torch.tensor([row.prompt + row.tokens])
    scores = transformers.LogitsProcessorList(steps)(text, logits[None])
    return int(scores.softmax(dim=1).multinomial(1, generator=torch.Generator().manual_seed(seed)))


def test_each_row_gets_the_token_that_transformers_gives_it_alone(either_branch):
    torch.manual_seed(0)
    dice = random.Random(0)
    for _ in range(40):
        options = DecodingOptions(
            repetition_penalty=dice.choice([0.5, 1.0, 2.0]),
            no_repeat_ngram_size=dice.randint(1, 4),
            min_new_tokens=dice.randint(0, 6),
            temperature=dice.uniform(0.3, 3),
            top_k=dice.randint(1, 20),
            top_p=dice.choice([1e-9, 0.3, 0.7, 0.95, 1.0]),
        )
        rows = []
        for seed in range(6):
            prompt = dice.choices(range(4), k=dice.randint(1, 9))
            tokens = dice.choices(range(4), k=dice.randint(0, 9))
            rows.append(Row(prompt, 99, torch.Generator().manual_seed(seed), tokens))
        logits = torch.randn(6, 12)
        expected = [transformers_choice(logits[i], rows[i], options, i) for i in range(6)]
        assert choose(logits, rows, options, [0]) == expected, options


def test_tokens_of_many_blocks_are_drawn_by_their_probabilities():
    tokens = [0, 127, 128, 200, 299]
    shares = torch.tensor([0.1, 0.3, 0.05, 0.35, 0.2])
    logits = torch.full((4000, 300), -torch.inf)
    logits[:, tokens] = shares.log()
    rows = [Row([1], 1, torch.Generator().manual_seed(seed)) for seed in range(4000)]
    drawn = choose(logits, rows, RolloutDecoding(temperature=1.0), [])
    counts = torch.tensor([drawn.count(token) for token in tokens])
    assert counts.sum() == 4000 and (counts / 4000 - shares).abs().max() < 0.025


def test_packed_weights_give_the_same_products_within_their_budget():
    torch.manual_seed(0)
    weights, bias = list(torch.randn(2, 300, 256) / 16), torch.randn(300)
    linear = products.PackedLinear(CPU)
    linear.spare_bytes = weights[0].nbytes
    for rows in [*range(1, 12), 1, 70]:
        inputs = torch.randn(2 * rows, 1, 256)[::2]
        for weight in weights:
            expected = inputs.double() @ weight.double().T + bias
            torch.testing.assert_close(linear(inputs, weight, bias), expected.float())
    assert len(linear.packed) == linear.has_onednn
