"""Each corpus's loss in the record, against the run's own weights on that corpus's samples."""

import json
from collections import defaultdict

import pytest
import torch

from megatron_ext.files.metrics_reader import read_metrics, series
from megatron_ext.inference.loading import open_checkpoint
from tests.harness.corpora import EOD, write_documents
from tests.harness.runs import TINY, attempt, train

# The weights never change. A corpus is known by its tokens: web's are below 100, code's above.
STILL = "--lr 0 --num-layers 2 --train-iters 4 --log-interval 2 --eval-interval 4 --eod-mask-loss"
PACKED = "--dataloader-inter-document-masking"


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpora")
    lots = torch.Generator().manual_seed(0)

    def documents(low, high, count):
        sizes = torch.randint(1, 8, (count,), generator=lots) * 4 - 1
        return [[*torch.randint(low, high, (n,), generator=lots).tolist(), EOD] for n in sizes]

    web = write_documents(folder / "web", documents(0, 5, 60))
    code = write_documents(folder / "code", documents(100, 200, 100))
    return web, code


def blend(corpora):
    return "--data-path 1 {} 2 {} --split 60,20,20".format(*corpora)


def by_corpus(folder):
    return {
        (record["event"], record["step"], name): value
        for record in read_metrics(folder)
        for name, value in record.items()
        if name.startswith("loss/")
    }


def expected_means(model, batches):
    losses = defaultdict(list)
    for tokens, labels in batches:
        each = torch.nn.functional.cross_entropy(model.logits(tokens).mT, labels, reduction="none")
        for row, row_losses in zip(tokens, each, strict=True):
            losses["web" if row.min() < 100 else "code"] += row_losses[row != EOD].tolist()
    return {name: sum(values) / len(values) for name, values in losses.items()}


def watched_run(flags, folder):
    """The tokens and labels that the model has read, by the record that must count them."""
    from megatron.training.callbacks import Callback

    batches = {}
    since = []

    class Watcher(Callback):
        def on_train_start(self, context):
            context.model[0].register_forward_pre_hook(self.note, with_kwargs=True)

        def note(self, model, _, inputs):
            since.append((inputs["input_ids"], inputs["labels"]))

        def close(self, event, context):
            batches.setdefault((event, context.train_state.iteration), since.copy())
            since.clear()

        def on_log(self, context):
            self.close("train", context)

        def on_eval_end(self, context):
            self.close("validation", context)

        def on_test_end(self, context):
            self.close("test", context)

    train(STILL, flags, f"--save {folder}", callbacks=[Watcher()])
    return batches


def first_records(folder):
    return {(each["event"], each["step"]): each for each in reversed(read_metrics(folder))}


def test_each_corpus_of_a_blend(corpora, tmp_path):
    batches = watched_run(blend(corpora), tmp_path)
    records = first_records(tmp_path)
    assert {event for event, _ in batches} == {"train", "validation", "test"}
    with open_checkpoint(tmp_path) as model:
        for key, seen in batches.items():
            expected = expected_means(model, seen)
            assert abs(expected["web"] - expected["code"]) > 0.01
            found = {name: records[key][f"loss/{name}"] for name in expected}
            assert found == pytest.approx(expected, abs=1e-5)
    start = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])
    assert start["version"] == 1


def sets(corpora):
    web, code = corpora
    return (
        f"--train-data-path {web} --valid-data-path {web} {code} "
        "--multiple-validation-sets --full-validation --eval-global-batch-size 2"
    )


UNSPLIT = TINY.replace("--split 90,10,0", "")


def train_unsplit(*flags):
    train(*flags, base=UNSPLIT)


@pytest.mark.slow
def test_each_validation_set_has_the_loss_that_megatron_prints(corpora, tmp_path, capsys):
    judged = "--validation-set-names a b --validation-metric loss/a --patience 5"
    train_unsplit(STILL, sets(corpora), judged, f"--save {tmp_path}")
    printed = capsys.readouterr().out
    records = read_metrics(tmp_path)
    for name in "ab":
        line = next(line for line in printed.splitlines() if f"validation-{name} loss" in line)
        expected = float(line.split("value: ")[1].split()[0])
        assert series(records, "validation", f"loss/{name}")[1] == pytest.approx([expected])
    assert series(records, "validation", "loss")[1] == pytest.approx([expected])


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("", "needs --full-validation"),
        ("--full-validation --validation-set-names a", "needs 2 names"),
        ("--full-validation --test-data-path {0}", "cannot have a test split"),
    ],
)
def test_validation_sets_that_would_fail_late(change, expected, corpora):
    flags = sets(corpora).replace("--full-validation", change.format(*corpora))
    assert expected in attempt(train_unsplit, flags)


def test_corpora_of_one_name_stay_apart_and_a_rare_one_can_judge(corpora, tmp_path):
    web, _ = corpora
    other = write_documents(tmp_path / "web", [[7] * 40] * 10)
    data = f"--data-path 1 {web} 1 {other} --split 50,50,0 --eval-global-batch-size 1"
    flags = f"--eval-micro-batch-size 1 --patience 5 --validation-metric loss/{other}"
    train(STILL, data, flags, f"--save {tmp_path}/run --save-interval 4")
    first = first_records(tmp_path / "run")["validation", 4]
    assert first[f"loss/{web}"] == pytest.approx(first["loss"])
    assert first[f"loss/{other}"] is None
    assert "NaN" not in (tmp_path / "run/iter_0000004/megatron_ext.json").read_text()


def on_two_ranks(pool, folder, data, layout, run=train):
    """Both runs start from the same weights."""
    pool.run(1, run, STILL, data, f"--save {folder}/one")
    start = f"--pretrained-checkpoint {folder}/one --save {folder}/two"
    pool.run(2, run, STILL, data, layout, start)
    expected = by_corpus(folder / "one")
    assert len(expected) >= 2
    assert by_corpus(folder / "two") == pytest.approx(expected, abs=1e-4)


LAYOUTS = [
    "",
    "--tensor-model-parallel-size 2 --sequence-parallel",
    "--pipeline-model-parallel-size 2",
]


@pytest.mark.parametrize("layout", [*LAYOUTS, "--context-parallel-size 2"])
def test_a_blend_in_any_layout(layout, corpora, ranks, tmp_path):
    on_two_ranks(ranks, tmp_path, blend(corpora), layout)


def test_a_blend_on_virtual_stages(corpora, ranks, tmp_path):
    layout = "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"
    on_two_ranks(ranks, tmp_path, f"{blend(corpora)} --num-layers 4", layout)


@pytest.mark.parametrize("layout", [*LAYOUTS[1:], "--context-parallel-size 2"])
def test_validation_sets_in_any_layout(layout, corpora, ranks, tmp_path):
    on_two_ranks(ranks, tmp_path, sets(corpora), layout, train_unsplit)


def test_a_packed_blend_on_transformer_engine(corpora, ranks, te_ranks, tmp_path):
    data = f"{blend(corpora)} {PACKED} --bf16"
    ranks.run(1, train, STILL, data, f"--save {tmp_path}/one")
    start = f"--pretrained-checkpoint {tmp_path}/one --save {tmp_path}/two"
    te_ranks.run(2, train, STILL, data, LAYOUTS[1], start)
    expected = by_corpus(tmp_path / "one")
    assert len(expected) >= 2
    assert by_corpus(tmp_path / "two") == pytest.approx(expected, abs=5e-3)
