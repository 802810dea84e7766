"""Cached decoding against whole forward passes, one prompt at a time."""

import pytest
import torch

from megatron_ext.inference.decoding import speculation
from megatron_ext.inference.decoding.cache import Cache, stepping
from megatron_ext.inference.generation import Generator
from megatron_ext.inference.loading import open_checkpoint
from megatron_ext.inference.options import DecodingOptions
from tests.harness.corpora import EOD
from tests.harness.ranks import dist_url

PROMPTS = [[3], [9, 10, 12, 13, 15, 16, 18], [40, 41, 43]]


def uncached_greedy(model, prompt, count):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count and (tokens == prompt or tokens[-1] != EOD):
        tokens.append(int(model.logits(torch.tensor([tokens]))[0, -1].argmax()))
    return tokens[len(prompt) :]


def tokens(model, prompts=PROMPTS, **options):
    found = Generator(model, DecodingOptions(**{"max_new_tokens": 12} | options))(prompts)
    return [[each.tokens for each in best] for best in found]


@pytest.mark.parametrize("name", ["gpt2", "llama", "deepseek", "window", "sinks", "unusual"])
@pytest.mark.slow
def test_the_cache_and_the_batch_change_nothing(checkpoint, name):
    with open_checkpoint(checkpoint(name)) as model:
        expected = [[uncached_greedy(model, prompt, 12)] for prompt in PROMPTS]
        assert tokens(model) == expected
        assert tokens(model, PROMPTS[1:2]) == expected[1:2]
        row, cache = torch.tensor([PROMPTS[1]]), Cache(8)
        whole = model.hidden(row)
        with stepping(model.gpt) as stepper:
            for part in (slice(0, 2), slice(2, 6), slice(6, 7)):
                with stepper.continuing(cache, part.stop - part.start):
                    hidden = model.hidden(row[:, part], torch.arange(7)[None, part])
                torch.testing.assert_close(hidden, whole[part], atol=2e-5, rtol=0)
        beams = {"num_beams": 3, "n_best": 2, "repetition_penalty": 1.3}
        assert tokens(model, **beams) == [tokens(model, [p], **beams)[0] for p in PROMPTS]


@pytest.mark.parametrize("name", ["llama", "deepseek"])
def test_speculation_gives_the_greedy_tokens(checkpoint, name, monkeypatch):
    with open_checkpoint(checkpoint(name)) as model:
        expected = tokens(model)
        assert tokens(model, speculative=True) == expected
        assert tokens(model, speculative=True, max_new_tokens=1) == tokens(model, max_new_tokens=1)

        # These depths are untrained. Drafts that are often right reach the other branches.
        truth, draft = PROMPTS[1] + expected[1][0], speculation._Drafter.draft

        def better_draft(self, known, most):
            guesses = enumerate(draft(self, known, most), start=len(known))
            return [truth[place] if place % 4 else guess for place, guess in guesses]

        monkeypatch.setattr(speculation._Drafter, "draft", better_draft)
        generator = Generator(model, DecodingOptions(max_new_tokens=12, speculative=True))
        assert generator(PROMPTS[1:2])[0][0].tokens == expected[1][0]
        assert 0 < generator.tally.accepted < generator.tally.drafted


@pytest.mark.parametrize("name", ["llama", "deepseek"])
def test_drafts_are_what_the_depths_compute_in_training(checkpoint, name):
    known = list(range(20, 32))
    with open_checkpoint(checkpoint(name)) as model:
        gpt, hidden = model.gpt, model.hidden(torch.tensor([known]))
        with stepping(gpt) as stepper:
            drafter = speculation._Drafter(model, stepper, 32)
            drafter.states[0, : len(known)] = hidden
            for length in (2, 3, 7, 8, 12):
                drafts = drafter.draft(known[:length], 9)
        row = torch.tensor([known + drafts])
        levels = gpt.mtp(
            input_ids=row,
            position_ids=torch.arange(row.shape[1])[None],
            hidden_states=model.hidden(row),
            attention_mask=None,
            rotary_pos_emb=gpt._preprocess(row, None)[1],
            embedding=gpt.embedding,
        ).unflatten(0, (len(drafts) + 1, -1))
        torch.testing.assert_close(drafter.states[:, :11], levels[:, :11], atol=1e-4, rtol=0)


def on_ranks(folder, *flags):
    with open_checkpoint(folder, "--dist-url", dist_url(), *flags) as model:
        torch.manual_seed(0)
        return tokens(model), tokens(model, speculative=True), tokens(model, top_k=5)


@pytest.mark.parametrize("layout", ["tensor", "expert"])
def test_a_split_model_gives_the_same_tokens(checkpoint, ranks, layout):
    folder = checkpoint("deepseek")
    split = ranks.run(2, on_ranks, folder, f"--{layout}-model-parallel-size", "2")
    assert split == [on_ranks(folder)] * 2
