"""Cached decoding against whole forward passes, one prompt at a time."""

from unittest import mock

import pytest
import torch

from megatron_ext.inference.decoding import engine, speculation
from megatron_ext.inference.decoding.cache import Cache, stepping
from megatron_ext.inference.decoding.ensemble import Ensemble
from megatron_ext.inference.decoding.requests import Request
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


def tokens(model, prompts=PROMPTS, batch_size=None, limits=None, **options):
    generator = Generator(model, DecodingOptions(**{"max_new_tokens": 12} | options))
    return [[each.tokens for each in best] for best in generator(prompts, batch_size, limits)]


def logits_of_a_busy_engine(model):
    """For each token that is chosen: the text before it, and its logits."""
    seen, choose = [], engine.choose

    def noting(logits, rows, *others):
        seen.extend(zip([row.prompt + row.tokens for row in rows], logits.clone(), strict=True))
        return choose(logits, rows, *others)

    prompts = [*PROMPTS, [40, 41, 7, 8], [40, 41, 7, 8]]
    with mock.patch.object(engine, "choose", noting):
        tokens(model, prompts, 2, [5, 2, 4, 1, 2], temperature=1.0, n_best=2)
    return seen


@pytest.mark.parametrize("name", ["gpt2", "llama", "deepseek", "window", "sinks", "unusual"])
@pytest.mark.slow
def test_the_cache_and_the_batch_change_nothing(checkpoint, name):
    with open_checkpoint(checkpoint(name)) as model:
        expected = [[uncached_greedy(model, prompt, 12)] for prompt in PROMPTS]
        assert tokens(model) == expected
        assert tokens(model, PROMPTS[1:2]) == expected[1:2]
        for text, logits in logits_of_a_busy_engine(model):
            whole = model.logits(torch.tensor([text]))[0, -1, : len(logits)]
            torch.testing.assert_close(logits, whole, atol=2e-5, rtol=0)
        row, cache = torch.tensor([PROMPTS[1]]), Cache(8)
        whole = model.hidden(row)
        with stepping(model.gpt) as stepper:
            for part in (slice(0, 2), slice(2, 6), slice(6, 7)):
                with stepper.continuing(cache, part.stop - part.start):
                    hidden = model.hidden(row[:, part], torch.arange(7)[None, part])
                torch.testing.assert_close(hidden, whole[part], atol=2e-5, rtol=0)
        beams = {"num_beams": 3, "n_best": 2, "repetition_penalty": 1.3}
        assert tokens(model, **beams) == [tokens(model, [p], **beams)[0] for p in PROMPTS]


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(checkpoint):
    options = {"temperature": 1.0, "n_best": 2, "max_new_tokens": 4}
    with open_checkpoint(checkpoint("llama")) as model:
        state = torch.get_rng_state()
        for beams in (1, 2):
            options["num_beams"] = beams
            whole = tokens(model, **options)
            assert tokens(model, batch_size=1, **options) == whole
            assert tokens(model, [[5, 6], *PROMPTS[1:]], 2, [1, 4, 4], **options)[1:] == whole[1:]
            assert tokens(model, seed=1, **options) != whole
            assert all(one != other for one, other in whole)
        generator = Generator(model, DecodingOptions(**options))
        assert generator(PROMPTS[:1]) != generator(PROMPTS[:1])
        assert torch.equal(torch.get_rng_state(), state)


def test_no_token_is_computed_twice_or_for_a_finished_row(checkpoint):
    long, short = Request([1, 2, 3], 5, [0]), Request([4, 5], 2, [0, 1])
    waiting, late = Request([1, 2, 9, 9], 2, [0]), Request([7], 1, [0])
    with open_checkpoint(checkpoint("llama")) as model, (alone := Ensemble(model)).decoding():
        model.hidden = mock.Mock(wraps=model.hidden)
        running = engine.Engine(alone, DecodingOptions(), [], None, size=3)
        for request in (long, short, waiting):
            running.add(request)
        for step in range(7):
            if step == 3:
                running.add(late)
            running.step()
    sizes = [call.args[0].numel() for call in model.hidden.call_args_list]
    assert sizes == [3 + 2, 1 + 2, 1 + 2, 2 + 1, 1]
    assert all(request.is_finished for request in (long, short, waiting, late))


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
        torch.manual_seed(torch.distributed.get_rank())
        sampled = tokens(model, PROMPTS, 2, [3, 9, 5], top_k=5, n_best=2)
        return tokens(model), tokens(model, speculative=True), sampled


@pytest.mark.parametrize("layout", ["tensor", "expert"])
def test_a_split_model_gives_the_same_tokens(checkpoint, ranks, layout):
    folder = checkpoint("deepseek")
    split = ranks.run(2, on_ranks, folder, f"--{layout}-model-parallel-size", "2")
    assert split == [on_ranks(folder)] * 2
