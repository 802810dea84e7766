"""Retention, torn checkpoints, callbacks' state, guards and records."""

import json
import os
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from megatron.training.callbacks import Callback

from megatron_ext.arguments.run_options import RetentionOptions
from megatron_ext.checkpoints.folders import MANIFEST, TRACKER, step_to_load, steps_in
from megatron_ext.checkpoints.retention import expired
from megatron_ext.cli import main
from megatron_ext.data.corpus import Corpus
from megatron_ext.features.heartbeat import Watchdog
from megatron_ext.files.metrics_reader import read_metrics, series
from tests.harness.checking import judged
from tests.harness.corpora import write_corpus
from tests.harness.runs import DROPOUT, TINY, largest_difference, train

SMALL = f"{DROPOUT} --num-layers 1 --global-batch-size 2 --train-iters 6 --num-workers 0"


@pytest.fixture(scope="module")
def flags(corpus):
    return f"{SMALL} --data-path {corpus} --save-interval 2"


@pytest.fixture(scope="module")
def whole(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    more = "--log-interval 2 --eval-interval 2 --peak-tflops 1"
    return folder, train(flags, more, f"--save {folder}")


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole[0], tmp_path / "copy")


class Scripted(Callback):
    def __init__(self, *scores):
        self.scores = scores

    def on_eval_end(self, context):
        context.total_loss_dict["accuracy"] = self.scores[context.train_state.iteration - 1]


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_truncated_shard_is_passed_over_loudly(has_manifest, copy, whole, flags, capsys, refusal):
    os.truncate(copy / "iter_0000006/__0_0.distcp", 5000)
    if not has_manifest:
        for path in copy.glob(f"*/{MANIFEST}"):
            path.unlink()
    main(["inspect", str(copy)])
    listing = capsys.readouterr().out
    assert listing.count("whole") == 2 and "TORN: __0_0" in listing and "takes step 4" in listing
    assert "is torn" in refusal(f"train {TINY} {flags} --load {copy} --ckpt-step 6")
    record = train(flags, f"--save {copy} --auto-resume")
    assert "Going back to step 4" in capsys.readouterr().err
    assert record.losses == whole[1].losses[4:]


def test_editing_the_tracker_rolls_back(copy, whole, flags, refusal):
    (copy / TRACKER).write_text("2\r\n")
    assert train(flags, f"--save {copy} --load {copy}").losses == whole[1].losses[2:]
    assert series(read_metrics(copy), "train", "loss")[0] == [1, 2, 3, 6]
    assert not any(copy.glob("replaced*"))
    for text, expected in [
        ("3", "iter_0000003 does not exist"),
        ("iter_2", "number alone"),
        ("release", "delete latest_train_state.pt"),
    ]:
        (copy / TRACKER).write_text(text)
        assert expected in refusal(f"train {TINY} {flags} --load {copy}")


def test_steps_left_behind_by_a_rollback_do_not_count_for_retention(copy, flags):
    (copy / TRACKER).write_text("2")
    train(flags, f"--save {copy} --auto-resume --save-interval 6 --keep-last-checkpoints 2")
    assert list(steps_in(copy)) == [2, 6]
    assert [path.name[:-5] for path in copy.glob("replaced*")] == ["replaced_iter_0000004"]


def test_a_branch_deletes_nothing_of_its_sibling(copy, whole, flags):
    (copy / "iter_0000002" / MANIFEST).write_text(json.dumps({"version": 2}))
    train(flags, f"--load {whole[0]} --ckpt-step 4 --save {copy} --keep-last-checkpoints 1")
    assert list(steps_in(copy)) == [2, 4, 6] and any(copy.glob("replaced_iter_0000006*"))


def test_a_lost_tracker(copy, flags, capsys):
    (copy / TRACKER).unlink()
    os.truncate(copy / "iter_0000006/__0_0.distcp", 5000)
    assert step_to_load(str(copy), None, []) == 4
    main(["inspect", f"{copy}/iter_0000006"])
    assert "TORN" in capsys.readouterr().out
    (copy / "latest_train_state.pt").unlink()
    notices = judged(f"{flags} --save {copy} --auto-resume", base=TINY).notices
    assert "starts over. To go on from step 6" in " ".join(notices)


def test_auto_resume_says_how_to_drop_the_optimizer(copy, flags, refusal):
    more = f"--save {copy} --auto-resume --no-load-optim --optimizer sgd"
    assert "--auto-resume overrides" in refusal(f"train {TINY} {flags} {more}")


def test_judging_needs_validation_data(flags, refusal):
    assert "need validation data" in refusal(
        f"train {TINY} {flags} --split 100,0,0 --eval-interval 2 --patience 1"
    )


def test_skipped_steps_count_as_heartbeats():
    context = SimpleNamespace(train_state=SimpleNamespace(iteration=0))
    with Watchdog(600, 0, str) as heartbeat:
        heartbeat.on_train_step_end(context)
        first, context.train_state.iteration = heartbeat.deadline, 7
        for _ in range(300):
            time.sleep(0.1 * (heartbeat.deadline == first))
        assert heartbeat.deadline > first


def test_callbacks_get_the_state_of_the_loaded_step(flags, tmp_path):
    class Counter(Callback):
        def __init__(self, count):
            self.count = count

        def on_train_step_end(self, context):
            self.count += 1

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    train(flags, f"--save {tmp_path}", callbacks=[Counter(10), Counter(torch.tensor(20))])
    again = [Counter(0), Counter(torch.tensor(0))]
    train(flags, f"--load {tmp_path} --ckpt-step 4", callbacks=again)
    assert [each.count for each in again] == [16, 26]


@given(
    st.dictionaries(st.integers(1, 30), st.floats(0, 9) | st.just(np.nan), min_size=1),
    st.integers(1, 4),
    st.integers(1, 4),
    st.sampled_from(["min", "max"]),
    st.none() | st.integers(2, 9),
)
def test_deleting_step_by_step_keeps_the_last_the_best_and_the_multiples(
    scores, last, best, goal, interval
):
    options = RetentionOptions(last, best, validation_metric="score", validation_goal=goal)
    present = {}
    for step in sorted(scores):
        present[step] = {"score": scores[step]}
        for old in expired(present, options, interval):
            del present[old]
    steps = np.array(sorted(scores))
    order = np.argsort([scores[s] * (1 if goal == "min" else -1) for s in steps], kind="stable")
    multiples = steps[steps % interval == 0] if interval else []
    assert set(present) == {*steps[-last:], *steps[order[:best]], *multiples}


def test_retention_deletes_only_this_runs_own(whole, flags, tmp_path):
    shutil.copytree(whole[0] / "iter_0000002", tmp_path / "iter_0000000")
    shutil.copytree(whole[0] / "iter_0000002", tmp_path / "iter_0000001")
    keep = (
        "--save-interval 1 --eval-interval 1 --keep-best-checkpoints 1 --save-retain-interval 4 "
        "--validation-metric accuracy --validation-goal max"
    )
    train(flags, keep, f"--save {tmp_path}", callbacks=[Scripted(1, 9, 3, 4, 5, 6)])
    assert list(steps_in(tmp_path)) == [0, 2, 4, 6] and any(tmp_path.glob("replaced_iter_0000001*"))


@pytest.mark.slow
def test_patience_lasts_through_a_restart(flags, tmp_path):
    patient = f"{flags} --eval-interval 1 --patience 2 --validation-metric accuracy"
    patient += f" --save {tmp_path} --auto-resume"
    scores = [Scripted(5, 6, 4, 4, 7, 1)]
    with pytest.raises(SystemExit):
        train(patient, "--exit-interval 4", callbacks=scores)
    assert len(train(patient, callbacks=scores).losses) == 1 and max(steps_in(tmp_path)) == 5
    assert train(patient, callbacks=scores).losses == []


@pytest.mark.slow
def test_a_save_before_the_first_update_resumes(flags, tmp_path):
    flags += " --fp16 --train-iters 3 --eval-iters 0 --num-layers 1"
    resumed = f"{flags} --save {tmp_path} --auto-resume".split()
    with pytest.raises(SystemExit):
        main(["train", *TINY.split(), *resumed, "--exit-interval=2"])
    main(["train", *TINY.split(), *resumed])
    assert list(steps_in(tmp_path)) == [2, 3]


def test_the_time_limit_saves(flags, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron.training.training._TRAIN_START_TIME", 0)
    with pytest.raises(SystemExit) as stop:
        train(flags, f"--save {tmp_path} --exit-duration-in-mins 5")
    assert not stop.value.code and list(steps_in(tmp_path)) == [1]


def updates(flags):
    """For each step, whether this rank's weights moved."""

    class Watcher(Callback):
        def __init__(self):
            self.moved = []

        def on_train_step_start(self, context):
            self.before = next(context.model[0].parameters()).clone()

        def on_train_step_end(self, context):
            self.moved.append(not torch.equal(self.before, next(context.model[0].parameters())))

    return train(flags, callbacks=[watcher := Watcher()]).gradient_norms, watcher.moved


@pytest.mark.parametrize(
    "layout", ["--use-distributed-optimizer", "--pipeline-model-parallel-size 2"]
)
def test_an_outlier_is_skipped_on_every_rank(layout, corpus, ranks):
    flags = f"--data-path {corpus} --num-layers 2 --lr 1e-5 {layout}"
    threshold = max(ranks.run(2, updates, flags)[0][0]) * 0.999
    for norms, moved in ranks.run(2, updates, f"{flags} --grad-norm-skip-threshold {threshold}"):
        assert moved == [norm <= threshold for norm in norms] and len(set(moved)) == 2


def test_skipped_batches_are_passed_over(corpus, tmp_path, ranks):
    flags = f"--data-path {corpus} --lr 0 --train-iters 6 --pipeline-model-parallel-size 2"
    flags += " --num-layers-per-virtual-pipeline-stage 1"
    losses = ranks.run(2, train, flags)[1].losses
    skipping = f"--skip-batches 2-3,6 --save {tmp_path} --save-interval 6"
    assert ranks.run(2, train, flags, skipping)[1].losses == [losses[0], *losses[3:5]]
    assert list(steps_in(tmp_path)) == [6]


def test_epochs_set_the_length(tmp_path):
    corpora = [write_corpus(tmp_path / name, size) for name, size in (("a", 20), ("b", 10))]
    flags = f"--data-path {' '.join(corpora)} --split 100,0,0 --train-epochs 2.5 --num-layers 1"
    tokens = sum(Corpus(prefix).tokens for prefix in corpora)
    record = train(flags, base=TINY.replace("--train-iters 5", ""))
    assert len(record.losses) == int(2.5 * tokens / 32 / 8) > 3


@pytest.mark.slow
def test_the_record_and_its_plot(whole, copy, tmp_path, refusal):
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"event": "train", "st')
    records, record = read_metrics(copy), whole[1]
    steps, losses = series(records, "train", "loss")
    assert steps == [1, 2, 4, 6] and losses[3] == pytest.approx(np.mean(record.losses[4:]))
    assert series(records, "validation", "loss")[1][0] == record.validation_losses[0]
    first = records[0]
    assert (first["learning_rate"], first["grad_norm"]) == (1e-3, record.gradient_norms[0])
    assert first["tokens"] == 64 and first["mfu"] == first["tflops_per_device"] > 0
    main(["plot", str(copy), str(whole[0]), "--output", f"{tmp_path}/a.png"])
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    main(f"plot --output {tmp_path}/a.svg --runs {copy} {whole[0]}".split())
    picture = (tmp_path / "a.svg").read_text()
    assert str(copy) in picture and str(whole[0]) in picture  # In the legend.
    assert "cannot read" in refusal(f"plot {tmp_path}")


def test_another_layout_goes_on_or_says_what_is_lost(corpus, tmp_path, ranks, refusal):
    flags = f"--data-path {corpus} --num-layers 2 --train-iters 4 --eval-iters 0"
    expected = train(flags, f"--save {tmp_path} --save-interval 2")
    del expected.losses[:2], expected.gradient_norms[:2]
    resume = f"{flags} --load {tmp_path} --ckpt-step 2"
    for layout in ("", "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"):
        assert largest_difference(ranks.run(2, train, resume, layout)[1], expected) < 1e-5
    notices = " ".join(judged(f"{resume} {DROPOUT} --world-size 2 --seed 5", base=TINY).notices)
    assert "random state cannot be kept" in notices and "--seed was 1234 and is 5" in notices


@pytest.mark.slow
def test_the_torch_format_loads_but_never_with_weights_missing(flags, tmp_path, refusal):
    flags += " --ckpt-format torch"
    losses = train(flags, f"--save {tmp_path}").losses
    assert train(flags, f"--load {tmp_path} --ckpt-step 4").losses == losses[4:]
    (path,) = tmp_path.glob("iter_0000006/*/*.pt")
    state = torch.load(path, weights_only=False)
    del state["model"]["decoder.final_layernorm.weight"]
    torch.save(state, path)
    (path.parents[1] / MANIFEST).unlink()
    assert "final_layernorm" in refusal(f"train {TINY} {flags} --load {tmp_path} --finetune")


def test_missing_distributed_weights_are_fatal(copy, flags, refusal, monkeypatch):
    monkeypatch.setattr("megatron_ext.job.inputs.mismatches", lambda *_: [])
    message = refusal(f"train {TINY} {flags} --qk-layernorm --pretrained-checkpoint {copy}")
    assert "cannot load the checkpoint" in message and "q_layernorm" in message


def test_a_newer_manifest_is_not_taken_for_damage(copy, flags, refusal):
    (copy / "iter_0000006" / MANIFEST).write_text(json.dumps({"version": 2}))
    assert "newer megatron_ext" in refusal(f"train {TINY} {flags} --load {copy}")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--skip-batches 9-3", "a range such as"),
        ("--patience 2 --eval-iters 0", "needs validation"),
        ("--keep-best-checkpoints 1 --save s --save-interval 3 --eval-interval 2", "a multiple"),
        ("--keep-last-checkpoints 0", "at least 1"),
        ("--train-epochs 2", "conflict"),
        ("--grad-norm-skip-threshold nan", "above 0"),
    ],
)
def test_mistakes(flags, expected):
    assert expected in " ".join(judged(flags).errors)
