"""Phrases, groups, penalties, ensembles and scoring: against all texts there are, or a formula."""

import functools
import itertools
import json
import shlex
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_ext.cli import main
from megatron_ext.inference.decoding.phrases import Progress
from megatron_ext.inference.loading import open_checkpoint
from tests.harness.ranks import dist_url
from tests.harness.runs import GPT2, LLAMA, train

END = 3
TOKENS = range(END + 1)
PROMPT = (2, 0)
LIMIT = 5


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Three of four tokens, each with its log-probabilities after every text up to the limit."""
    root, tables = tmp_path_factory.mktemp("four-tokens"), []
    small = (
        "--num-layers 1 --vocab-size 4 --mock-data --train-iters 1 --eval-iters 0 --num-workers 0"
    )
    texts = list(itertools.product(TOKENS, repeat=LIMIT - 1))
    for seed, kind in enumerate([LLAMA, GPT2, LLAMA], 1):
        train(kind, small, f"--seed {seed} --save {root}/{seed}")
        with open_checkpoint(root / str(seed)) as model:
            rows = model.logits(torch.tensor([PROMPT + text for text in texts])).log_softmax(dim=2)
        pairs = itertools.product(zip(texts, rows[:, len(PROMPT) - 1 :], strict=True), range(LIMIT))
        tables.append({text[:length]: row[length] for (text, row), length in pairs})
    return [root / str(seed) for seed in (1, 2, 3)], tables


@pytest.fixture
def generate(models, capsys):
    def candidates(flags, source="--prompt '2 0' --json"):
        capsys.readouterr()
        limit = "" if "--score" in flags else f"--max-new-tokens {LIMIT}"
        words = f"generate --load {models[0][0]} {source} {limit} {flags} --dist-url {dist_url()}"
        main(shlex.split(words))
        lines = capsys.readouterr().out.splitlines()
        return [each for line in lines for each in json.loads(line)["candidates"]]

    return candidates


def tokens_of(candidates):
    return [tuple(each["tokens"]) for each in candidates]


def log_probability(table, text):
    return sum(float(table[text[:place]][token]) for place, token in enumerate(text))


def all_texts():
    yield from itertools.product(range(END), repeat=LIMIT)
    for length in range(LIMIT):
        yield from ((*text, END) for text in itertools.product(range(END), repeat=length))


def holds(text, phrases, in_order):
    text, start = bytes(text), 0
    for phrase in phrases:
        place = text.find(bytes(phrase), start)
        if place < 0:
            return False
        start = place + len(phrase) if in_order else 0
    return True


def greedy(scores_after):
    text = ()
    while len(text) < LIMIT and END not in text:
        text += (int(scores_after(text).argmax()),)
    return text


@pytest.mark.parametrize("in_order", [False, True])
def test_a_wide_search_finds_the_best_texts_with_the_phrases(models, generate, in_order):
    table, phrases = models[1][0], [(1, 1), (1, 0), (2,)]
    flags = "--require '1 1' '1 0' --require 2" + " --require-in-order" * in_order
    allowed = [text for text in all_texts() if holds(text, phrases, in_order)]
    scores = {text: log_probability(table, text) / len(text) ** 0.5 for text in allowed}
    best = sorted(scores, key=scores.get, reverse=True)[:6]
    found = generate(f"{flags} --num-beams 256 --n-best 6 --length-penalty 0.5")
    assert tokens_of(found) == best
    assert [each["score"] for each in found] == pytest.approx([scores[t] for t in best], abs=1e-5)
    assert tokens_of(generate(f"{flags} --num-beams 2"))[0] in allowed


def test_a_record_has_phrases_of_its_own_only_with_the_flag(generate, tmp_path):
    records = [{"prompt": "2 0", "require": each} for each in (["2 2 2"], "0 0 0")]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    source = f"--prompts-file {tmp_path}/a.jsonl"
    twos, zeros = tokens_of(generate("--num-beams 4 --require", source))
    assert holds(twos, [(2, 2, 2)], False) and holds(zeros, [(0, 0, 0)], False)
    assert len(set(tokens_of(generate("--num-beams 4", source)))) == 1


_TEXTS = st.lists(st.integers(0, 2), max_size=7).map(tuple)


@given(_TEXTS, st.lists(_TEXTS.map(lambda text: text[:3]).filter(len), max_size=3), st.booleans())
def test_progress_knows_what_is_missing_and_a_way_there(text, phrases, in_order):
    start = Progress(tuple((phrase,) for phrase in phrases), in_order)
    progress = functools.reduce(Progress.after, text, start)
    assert (progress.distance == 0) == holds(text, phrases, in_order)
    if progress.missing:
        assert min(progress.after(each).distance for each in progress.wanted) < progress.distance


@pytest.mark.parametrize("penalty", [0.0, 0.7, 3.0])
def test_each_group_avoids_the_tokens_of_those_before_it(models, generate, penalty):
    table, groups = models[1][0], [[()] for _ in range(3)]
    for _ in range(LIMIT):  # Algorithm 1 of arXiv 1610.02424, with two beams in a group.
        taken = Counter()
        for number, beams in enumerate(groups):
            grown = [(*beam, token) for beam in beams for token in range(END)]
            scores = {
                text: log_probability(table, text) - penalty * taken[text[-1]] for text in grown
            }
            groups[number] = sorted(grown, key=scores.get, reverse=True)[:2]
            taken.update(text[-1] for text in groups[number])
    texts = set(itertools.chain(*groups))
    flags = f"--num-beams 6 --num-beam-groups 3 --diversity-penalty {penalty} --n-best 6"
    found = tokens_of(generate(f"{flags} --min-new-tokens {LIMIT}"))
    assert found == sorted(texts, key=lambda text: -log_probability(table, text))
    assert (len(found) == 2) == (penalty == 0)


def test_a_repeat_costs_by_its_count(models, generate):
    table, texts = models[1][0], set()
    for frequency, presence in [(0, 0), (-3, 0), (0.6, -3), (3, 0), (0, 3)]:

        def scores(text, frequency=frequency, presence=presence):
            counts = torch.tensor([text.count(token) for token in TOKENS])
            return (table[text] - frequency * counts - presence * (counts > 0))[:END]

        flags = f"--frequency-penalty {frequency} --presence-penalty {presence}"
        assert tokens_of(generate(f"{flags} --min-new-tokens {LIMIT}")) == [greedy(scores)]
        texts.add(greedy(scores))
    assert len(texts) >= 3


def test_an_ensemble_averages_and_a_fusion_adds(models, generate):
    (_, second, third), (one, two, three) = models
    mixed = {text: ((one[text].exp() + two[text].exp()) / 2).log() for text in one}
    fused = {text: (mixed[text] - 0.8 * three[text]).log_softmax(dim=0) for text in one}
    fusion = f"--fusion-model {third} --fusion-weight -0.8"
    for flags, table in {
        f"--ensemble {second}": mixed,
        f"--ensemble {second} {fusion}": fused,
    }.items():
        assert tokens_of(generate(flags)) == [greedy(table.get)]
        best = sorted(all_texts(), key=lambda text: -log_probability(table, text) / len(text))
        assert tokens_of(generate(f"{flags} --num-beams 256 --n-best 4")) == best[:4]
        (scored,) = generate(f"{flags} --score '1 0 2'")
        assert scored["log_probability"] == pytest.approx(log_probability(table, (1, 0, 2)), 1e-5)


def test_given_continuations_get_their_log_probabilities(models, generate, tmp_path):
    table = models[1][0]
    texts = [greedy(table.get), (1,), (2,), (0, 0, 1), (0, 0, 2), (1, 2, 0, 0)]
    own = [" ".join(map(str, text)) for text in texts[:-1]]
    records = [{"prompt": "2 0", "continuation": own}, {"prompt": "2 0"}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    found = generate("--score '1 2 0 0' --batch-size 2", f"--prompts-file {tmp_path}/a.jsonl")
    assert tokens_of(found) == texts
    for text, each in zip(texts, found, strict=True):
        expected = [float(table[text[:place]][token]) for place, token in enumerate(text)]
        assert each["token_log_probabilities"] == pytest.approx(expected, abs=1e-5)
        assert each["log_probability"] == pytest.approx(sum(expected), abs=1e-5)
        assert each["is_greedy"] == (text == texts[0][: len(text)])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--num-beams 4 --require", "needs phrases"),
        ("--require 1", "need --num-beams"),
        ("--require 1 --num-beams 4 --top-k 2", "--top-k"),
        ("--require 3 --num-beams 4", "would end the text"),
        ("--require 1 2 0 --num-beams 4 --max-new-tokens 2", "room for 2"),
        ("--num-beams 4 --num-beam-groups 3", "a multiple"),
        ("--score 1 --num-beams 2", "--num-beams"),
        ("--score", 'no "continuation"'),
        ("--ensemble gone", "--ensemble gone"),
    ],
)
def test_a_search_that_cannot_be_made_is_refused(models, refusal, flags, words):
    assert words in refusal(f"generate --load {models[0][0]} --prompt 1 {flags}")


def test_an_ensemble_needs_one_tokenizer(models, checkpoint, refusal):
    flags = f"--load {models[0][0]} --prompt 1 --ensemble {checkpoint('llama')}"
    assert "another tokenizer" in refusal(f"generate {flags}")
