"""evaluate and generate on an imported model, against transformers on the original."""

import copy
import itertools
import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import ByteLevelBPETokenizer
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from megatron_ext.cli import main
from megatron_ext.inference.evaluation import Windows, score
from megatron_ext.inference.generation import Generator
from megatron_ext.inference.loading import open_checkpoint
from megatron_ext.inference.options import DecodingOptions, PromptOptions
from megatron_ext.inference.prompts import read_prompts
from tests.harness.corpora import write_documents
from tests.harness.ranks import dist_url

TEXT = "the cat sat on the mat, and the dog sat on the log. " * 12
PROMPTS = ["the cat", "and the dog sat on the", "a"]
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }} {% endfor %}[assistant]"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imported")
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator([TEXT], vocab_size=275, special_tokens=["<end>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, eos_token="<end>", chat_template=TEMPLATE
    )
    torch.manual_seed(0)
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64, "initializer_range": 0.3}
    config = GPT2Config(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **sizes)
    model = GPT2LMHeadModel(config).eval()
    # A second end token, and one that comes up soon.
    first = model.generate(torch.tensor([tokenizer.encode(PROMPTS[0])]), max_new_tokens=4)
    model.generation_config.eos_token_id = [0, int(first[0, -1])]
    model.save_pretrained(folder / "original")
    tokenizer.save_pretrained(folder / "original")
    main(["import-hf", str(folder / "original"), str(folder / "checkpoint")])
    return model, tokenizer, folder / "checkpoint"


def expected_tokens(original, prompt, **options):
    model, tokenizer, _ = original
    ids = torch.tensor([tokenizer.encode(prompt)])
    options |= {"max_new_tokens": 10, "pad_token_id": 0}
    rows = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, ids.shape[1] :]
    ends = model.generation_config.eos_token_id
    return [
        row[: next((i + 1 for i, token in enumerate(row) if token in ends), None)]
        for row in rows.tolist()
    ]


def test_each_strategy_gives_transformers_tokens(original):
    searches = [
        {},
        {"min_new_tokens": 8},
        {"repetition_penalty": 0.1},  # This model does not repeat itself unless it is made to.
        {"repetition_penalty": 0.1, "no_repeat_ngram_size": 2},
        {"num_beams": 4, "n_best": 3},
        {"num_beams": 4, "n_best": 3, "length_penalty": -1.0},
    ]
    samplings = [{"temperature": 3.0}, {"top_k": 3}, {"top_p": 0.5}, {"top_k": 9, "top_p": 0.8}]
    results = []
    with open_checkpoint(original[2]) as model:
        for options in searches + samplings:
            theirs = options.copy()
            theirs["num_return_sequences"] = theirs.pop("n_best", 1)
            prompts = PROMPTS
            if options in samplings:
                theirs, prompts = {"do_sample": True, "top_k": 0} | theirs, PROMPTS[1:2]
            torch.manual_seed(0)
            expected = [expected_tokens(original, prompt, **theirs) for prompt in prompts]
            generator = Generator(model, DecodingOptions(max_new_tokens=10, seed=0, **options))
            found = generator([model.encode(prompt, "") for prompt in prompts])
            assert [[each.tokens for each in best] for best in found] == expected, options
            results.append(expected)
    assert all(one != other for one, other in itertools.combinations(results, 2))


def run(capsys, *words):
    capsys.readouterr()
    main([str(word) for word in words])
    return capsys.readouterr().out


def test_only_the_continuation_is_printed(original, capsys):
    _, tokenizer, folder = original
    command = ("generate", "--load", folder, "--max-new-tokens", 10, "--prompt")
    ended = expected_tokens(original, PROMPTS[0])[0]
    assert run(capsys, *command, PROMPTS[0]) == tokenizer.decode(ended[:-1]) + "\n"

    chat = "[system] be brief [user] a [assistant]"
    found = json.loads(run(capsys, *command, "a", "--system", "be brief", "--json"))
    assert found["candidates"][0]["tokens"] == expected_tokens(original, chat)[0]

    seeded = [run(capsys, *command, "a", "--top-k", 50, "--seed", seed) for seed in (1, 1, 2)]
    assert seeded[0] == seeded[1] != seeded[2]


def test_flags_that_change_the_prompt_and_the_choice_of_tokens(original, capsys):
    def tokens(*flags):
        command = ("generate", "--load", original[2], "--max-new-tokens", 10, "--json")
        found = json.loads(run(capsys, *command, "--prompt", PROMPTS[1], *flags))
        return found["candidates"][0]["tokens"]

    (plain,) = expected_tokens(original, PROMPTS[1])
    (chat,) = expected_tokens(original, f"[user] {PROMPTS[1]} [assistant]")
    assert tokens("--chat") == chat != plain

    (repeating,) = expected_tokens(original, PROMPTS[1], repetition_penalty=0.1)
    (varied,) = expected_tokens(
        original, PROMPTS[1], repetition_penalty=0.1, no_repeat_ngram_size=2
    )
    assert tokens("--repetition-penalty", 0.1, "--no-repeat-ngram-size", 2) == varied
    (unpenalized,) = expected_tokens(original, PROMPTS[1], no_repeat_ngram_size=2)
    assert varied not in (repeating, unpenalized)


def test_a_prompts_roles_are_read_as_in_training(original, capsys, tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text(json.dumps({"messages": [{"role": " User", "content": PROMPTS[1]}]}))
    command = ("generate", "--load", original[2], "--max-new-tokens", 10, "--prompts-file", path)
    found = json.loads(run(capsys, *command))
    (expected,) = expected_tokens(original, f"[user] {PROMPTS[1]} [assistant]")
    assert found["candidates"][0]["tokens"] == expected


def test_a_file_of_prompts_with_a_stop_string(original, capsys, tmp_path):
    _, tokenizer, folder = original
    whole = tokenizer.decode(expected_tokens(original, PROMPTS[1], min_new_tokens=10)[0])
    stop = next(char for char in whole[1:] if char.isascii() and char != whole[0])
    records = [{"prompt": PROMPTS[1], "id": 7}, {"messages": [{"role": "user", "content": "a"}]}]
    (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
    (template := tmp_path / "plain.jinja").write_text("{{ messages[0].content }}")
    flags = ["--prompts-file", path, "--output", tmp_path / "out", "--chat-template", template]
    flags += ["--min-new-tokens", 10]
    assert not run(capsys, "generate", "--load", folder, *flags, "--stop", stop, "--batch-size", 2)
    first, second = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert (first["id"], first["continuation"]) == (7, whole[: whole.index(stop)])
    assert first["candidates"][0]["finish_reason"] == "stop"
    assert len(first["candidates"][0]["tokens"]) < 10
    assert (
        second["candidates"][0]["tokens"][0]
        == expected_tokens(original, "a", min_new_tokens=1)[0][0]
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompt_files_as_people_save_them(tmp_path, encoding):
    for name, text in [
        ("a.txt", "é one\r\n\r\ntwo"),
        ("b", '{"prompt": "é one"}\r\n\r\n"two"\r\n'),
    ]:
        (tmp_path / name).write_bytes(text.encode(encoding))
        prompts = read_prompts(PromptOptions(prompts_file=str(tmp_path / name)))
        assert [prompt.record["prompt"] for prompt in prompts] == ["é one", "two"]


@torch.no_grad()
def expected_loss(model, ids, length, stride):
    """Token by token, each from the start of the first window that reaches it."""
    losses = []
    for target in range(1, len(ids)):
        start = max(0, math.ceil((target - length) / stride)) * stride
        logits = model(torch.tensor([ids[start:target]])).logits[0, -1]
        losses.append(-logits.log_softmax(0)[ids[target]].item())
    return sum(losses) / len(losses)


def test_the_loss_of_a_text_and_of_a_split(original, capsys, tmp_path):
    model, tokenizer, folder = original
    ids = tokenizer.encode(TEXT)
    (tmp_path / "text").write_text(TEXT)
    command = ("evaluate", "--load", folder, "--json", "--seq-length", 16)
    flags = ("--text", tmp_path / "text", "--stride", 5, "--max-tokens", 50, "--batch-size", 3)
    found = json.loads(run(capsys, *command, *flags))
    assert found["tokens"] == 50
    assert found["loss"] == pytest.approx(expected_loss(model, ids[:51], 16, 5), abs=1e-5)
    assert found["perplexity"] == pytest.approx(math.exp(found["loss"]))

    prefix = write_documents(tmp_path / "corpus", [ids[:9], ids[9:20], ids[20:30], ids[30:70]])
    found = json.loads(run(capsys, *command, "--data-path", prefix, "--split", "3,1"))
    assert found["loss"] == pytest.approx(expected_loss(model, ids[30:70], 16, 16), abs=1e-5)


def loss_on_ranks(folder, ids, *flags):
    with open_checkpoint(folder, "--dist-url", dist_url(), *flags) as model:
        return score(model, np.array(ids), Windows(len(ids), 16, 16)).loss


@pytest.mark.parametrize("flags", ["", "--tensor-model-parallel-size 2"])
def test_ranks_share_the_windows_or_the_model(original, ranks, flags):
    model, tokenizer, folder = original
    ids = tokenizer.encode(TEXT)[:40]
    expected = pytest.approx(expected_loss(model, ids, 16, 16), abs=1e-5)
    assert ranks.run(2, loss_on_ranks, folder, ids, *flags.split()) == [expected] * 2


@given(st.integers(2, 60), st.integers(1, 20), st.integers(1, 20))
def test_windows_score_each_token_once(tokens, one, other):
    windows = Windows(tokens, max(one, other), min(one, other))
    spans = [windows.span(index) for index in range(len(windows))]
    assert [i for _, scored, end in spans for i in range(scored, end)] == list(range(tokens - 1))
    assert all(start <= scored < end <= start + windows.length for start, scored, end in spans)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("generate --prompt a --max-new-tokens 65", "above the model's 64 positions"),
        ("generate --prompt a --speculative", "this model has none"),
        ("generate --prompt a --speculative --top-p 0.9", "cannot have --top-p 0.9"),
        ("generate --prompt a --n-best 2", "needs as many --num-beams"),
        ("generate --prompt a --temperature -1", "must be 0 or more"),
        (f"generate --prompt a --output {__file__}", "exists"),
        ("generate --prompt a --lr 1", "unknown flag --lr"),
        ("generate", "give one of --prompt"),
        ("evaluate --text nowhere", "cannot read nowhere"),
        (f"evaluate --text {__file__} --seq-length 8 --stride 9", "would skip tokens"),
        (f"evaluate --text {__file__} --load nowhere", "no checkpoint there"),
    ],
)
def test_mistakes(original, refusal, words, expected):
    name, *flags = words.split()
    assert expected in refusal([name, "--load", original[2], *flags])


def test_a_text_is_read_only_as_far_as_it_is_scored(original, capsys, tmp_path):
    model, tokenizer, folder = original
    # The file has no byte-order mark, and a bad character at its end.
    (tmp_path / "text").write_bytes((TEXT * 400).encode("utf-16-le") + b"\x00\xd8")
    flags = ("--json", "--seq-length", 16, "--max-tokens", 20, "--text", tmp_path / "text")
    found = json.loads(run(capsys, "evaluate", "--load", folder, *flags))
    expected = expected_loss(model, tokenizer.encode(TEXT)[:21], 16, 16)
    assert found["loss"] == pytest.approx(expected, abs=1e-5)


def test_a_prompts_own_nan_comes_back_as_json(original, capsys, tmp_path):
    (tmp_path / "a.txt").write_text('{"prompt": "a", "score": NaN}')
    flags = ("--prompts-file", tmp_path / "a.txt", "--prompts-format", "jsonl")
    found = run(capsys, "generate", "--load", original[2], "--max-new-tokens", 1, *flags)
    assert json.loads(found)["score"] is None


@pytest.mark.parametrize("weight", [math.nan, 1e38])
def test_a_model_that_has_diverged(original, refusal, tmp_path, weight):
    model = copy.deepcopy(original[0])
    model.transformer.ln_f.weight.data.fill_(weight)
    model.save_pretrained(tmp_path / "a")
    original[1].save_pretrained(tmp_path / "a")
    main(["import-hf", str(tmp_path / "a"), str(tmp_path / "b")])
    for words in (
        f"evaluate --json --text {__file__} --max-tokens 9",
        "generate --prompt a --temperature 0.8",
        "generate --prompt a",
    ):
        assert "not finite" in refusal(f"{words} --load {tmp_path}/b")
