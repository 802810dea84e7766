"""Supervised fine-tuning, against transformers' loss on its own mask of the answers."""

import json

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from megatron_ext.chat.conversations import Example
from megatron_ext.chat.packing import PackedSamples, Packing
from megatron_ext.features.sft.rouge import rouge
from megatron_ext.files.metrics_reader import read_metrics, series
from megatron_ext.toolkit.cycling import Epochs
from tests.harness.checking import judged
from tests.harness.runs import largest_difference, train
from tests.harness.tuning import TUNING, tune

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}BEGIN{{ m.content }}<eos>"
    "END{% else %}{{ m.content }};{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
UNPADDED = "--padded-vocab-size 259"  # Rows of padding would take part in the softmax.
CHATS = [
    [("user", "hi"), ("assistant", "yes")],
    [("system", "be"), ("user", "a"), ("assistant", "a"), ("user", "b"), ("assistant", "cc")],
    [("user", "é?"), ("assistant", "no no")],
    [("user", "x"), ("assistant", "y")],
]
MESSAGES = [[{"role": role, "content": text} for role, text in chat] for chat in CHATS]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    (folder / "template").write_text(TEMPLATE.replace("BEGIN", "").replace("END", ""))
    rows = [*({"messages": chat} for chat in MESSAGES[:3]), {"prompt": "x", "response": "y"}]
    path = write_rows(folder / "a.jsonl", rows)
    return f"--sft --data-path {path} --chat-template {folder}/template"


def their_loss(source, examples):
    model = transformers.AutoModelForCausalLM.from_pretrained(source).eval()
    total = 0
    for ids, mask in examples:
        ids, mask = (
            transformers.BatchEncoding({"x": [each]}, tensor_type="pt").x for each in (ids, mask)
        )
        total += model(ids, labels=ids.where(mask == 1, -100)).loss.item() * int(mask.sum())
    return total / sum(sum(mask) for _, mask in examples)


@pytest.mark.parametrize("case", ["gpt2", "llama"])
def test_the_loss_is_transformers_packed_or_not(case, imported, chats):
    source, base = imported(case)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    marked = TEMPLATE.replace("BEGIN", "{% generation %}").replace("END", "{% endgeneration %}")
    options = {"chat_template": marked, "return_assistant_tokens_mask": True}
    encoded = [tokenizer.apply_chat_template(chat, **options) for chat in MESSAGES]
    expected = their_loss(
        source, [(each["input_ids"], each["assistant_masks"]) for each in encoded]
    )
    packed = tune(base, chats, UNPADDED, "--global-batch-size 2")
    unpacked = tune(base, chats, UNPADDED, "--no-sft-packing")
    assert packed.losses[0] == pytest.approx(expected, abs=1e-4)
    assert largest_difference(packed, unpacked) < 1e-3


def test_pairs_need_no_template(imported, tmp_path):
    source, base = imported("gpt2")
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "ab", "completion": " cd"}])
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids, tokenizer.chat_template = tokenizer.encode("ab cd<eos>"), None
    tokenizer.save_pretrained(tmp_path / "plain")
    expected = their_loss(source, [(ids, [0, 0, 0, 1, 1, 1, 1])])
    record = tune(base, f"--sft --data-path {path} --tokenizer-model {tmp_path}/plain", UNPADDED)
    assert record.losses[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["tensor-model", "pipeline-model", "context"])
def test_two_ranks_match_one(kind, imported, chats, ranks):
    base = imported("llama")[1]
    record = ranks.run(2, tune, base, chats, f"--{kind}-parallel-size 2")[1]
    assert largest_difference(record, tune(base, chats)) < 1e-3


@pytest.mark.slow
def test_generated_answers_are_scored(imported, chats, tmp_path):
    rows = [{"prompt": "a", "response": "b c"}, {"prompt": "d", "response": "e f g h"}]
    unlearnt = {"prompt": "i", "response": "j k"}
    path = write_rows(tmp_path / "a.jsonl", [*rows, *rows, *rows, unlearnt, unlearnt])
    flags = """
        --predict-with-generate --split 1,1,0 --eval-iters 1 --eval-interval 30 --train-iters 30
        --predict-samples 2 --predict-max-new-tokens 5
    """
    base, record = imported("llama")[1], f"--metrics-file {tmp_path}/m"
    tune(base, chats, f"--data-path {path} --lora-rank 8 --lr 3e-2", flags, record)
    # The first answer is whole. The second is cut to "e f g", which has two of its three pairs.
    expected = pytest.approx((1 + 0.8) / 2)
    assert series(read_metrics(tmp_path / "m"), "validation", "rouge-2") == ([30], [expected])


def test_rouge():
    scores = rouge("The cat, the mat sat", "the cat sat on the mat")
    assert scores == pytest.approx({"rouge-1": 10 / 11, "rouge-2": 4 / 9, "rouge-l": 8 / 11})
    assert rouge("你好", "你们好")["rouge-l"] == 0.8 and rouge("", "a")["rouge-1"] == 0


@given(
    st.lists(st.integers(2, 30), min_size=1),
    st.sampled_from(["left", "right", "delete"]),
    st.sampled_from([1, 4]),
)
@pytest.mark.slow
def test_packing_keeps_each_target_once(lengths, strategy, multiple):
    rows = [np.arange(size) + 100 * (number + 1) for number, size in enumerate(lengths)]
    packing = Packing(16, strategy, True, multiple)
    examples = [each for row in rows if (each := packing.cut(Example(row, row > 0))).has_target]
    rooms = packing.room(np.array([len(each.tokens) for each in examples], int))
    samples, found = PackedSamples(examples.__getitem__, *packing.bins(rooms), packing), []
    for sample in (samples[number] for number in range(len(samples))):
        counts = sample["loss_mask"] > 0
        assert (sample["padding_mask"] == ~counts).all()
        assert (sample["labels"] - sample["tokens"])[counts].eq(1).all()
        starts = sample["position_ids"].eq(0).nonzero()[:, 0].tolist()
        assert sample["cu_seqlens"].unique().tolist() == [*starts, 16]
        found += sample["labels"][counts].tolist()
    cut = {
        "left": lambda r: r[-17:],
        "right": lambda r: r[:17],
        "delete": lambda r: r[: 17 * (len(r) < 18)],
    }
    assert sorted(found) == [token for row in rows for token in cut[strategy](row)[1:]]


@given(st.lists(st.integers(1, 16), max_size=40))
def test_each_example_goes_to_the_first_of_the_fullest_samples_that_have_room(sizes):
    """A stored teacher's outputs, and a resumed run, rely on this very order."""
    expected = []
    for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
        filled = [sum(sizes[each] for each in sample) for sample in expected]
        fullest = max((each for each in filled if each + sizes[number] <= 16), default=None)
        if fullest is None:
            expected.append([number])
        else:
            expected[filled.index(fullest)].append(number)
    order, bounds = Packing(16).bins(np.array(sizes, int))
    assert [each.tolist() for each in np.split(order, bounds[1:])[:-1]] == expected


@given(st.integers(1, 20), st.integers(0, 5))
def test_each_epoch_has_each_sample(count, epoch):
    assert sorted(Epochs(count, 1)[epoch * count + n] for n in range(count)) == list(range(count))


def test_the_check_counts_long_rows_and_names_bad_ones(imported, chats, tmp_path):
    base = TUNING.replace(
        "--train-iters 3", f"--load {imported('gpt2')[1]} --finetune --device cpu"
    )
    findings = judged(
        f"{chats} --seq-length 16 --truncation-strategy delete --train-epochs 4", base
    )
    assert not findings.errors and "4 rows, of which 1 are too long" in " ".join(findings.notices)
    path = write_rows(tmp_path / "b.jsonl", [{"text": "a"}, {"messages": MESSAGES[0][:1]}])
    errors = judged(f"{chats} --data-path {path} --train-iters 1", base).errors
    assert "line 1: a row needs" in errors[0] and "line 2: no message" in errors[1]
    (tmp_path / "asks").write_text("{{ messages[0].content }}")
    errors = judged(f"{chats} --chat-template {tmp_path}/asks --train-iters 1", base).errors
    assert "line 1: the chat template writes no answer" in errors[0]


def test_epochs_with_the_other_spelling_of_the_length(imported, chats):
    sizes = "--num-layers 1 --hidden-size 8 --num-attention-heads 1 --max-position-embeddings 64"
    tokenizer = f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {imported('llama')[0]}"
    flags = (
        f"{chats} {sizes} {tokenizer} --micro-batch-size 1 --lr 1 --split 1,0,0 --no-sft-packing"
    )
    findings = judged("--encoder-seq-length 64 --train-epochs 3", base=flags)
    assert findings.errors == [] and "--train-epochs 3 is 12 samples." in findings.notices


@pytest.mark.slow
def test_a_rehearsal_generates_answers(imported, chats):
    from megatron_ext.preflight.rehearse import rehearse

    # Without them, there would be no such metric to keep checkpoints by.
    flags = f"""
        {chats} --hf-model {imported("llama")[0]} --lora-rank 4 --split 1,1,0 --export-hf tuned
        --predict-with-generate --eval-iters 1 --eval-interval 1 --save out --save-interval 1
        --keep-best-checkpoints 1 --validation-metric rouge-l --validation-goal max
    """
    report, _ = rehearse(flags.split())
    assert report.failure is None and report.done == ["base", "train and save", "resume"]


def test_a_ramp_over_one_epoch_ends_and_its_rerun_has_nothing_to_do(imported, chats, tmp_path):
    base = TUNING.replace("--train-iters 3", "").replace("size 2", "size 1")
    flags = f"--pretrained-checkpoint {imported('gpt2')[1]} {chats} --no-sft-packing"
    flags += f" --rampup-batch-size 2 2 2 --train-epochs 1 --save {tmp_path} --auto-resume"
    assert len(train(flags, base=base).losses) == 2  # Of 2 samples each, although the batch is 4.
    assert (tmp_path / "iter_0000002").is_dir()
    assert train(flags, base=base).losses == []
