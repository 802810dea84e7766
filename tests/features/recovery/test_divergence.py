"""A NaN or a spike costs the steps since the last checkpoint, and nothing else."""

import json
import shutil
import sys
import weakref
from pathlib import Path

import pytest
import torch
from megatron.training.callbacks import Callback

from megatron_ext.errors import UsageError
from megatron_ext.features.recovery import rollbacks
from tests.harness.checking import judged
from tests.harness.matrix import PP, SHARDED
from tests.harness.processes import ROOT, run_together
from tests.harness.runs import DROPOUT, TINY, train, weight_difference

NAN = float("nan")
LAST = "iter_0000008"


class BadBatch(Callback):
    """Scales the losses of some steps, or only their gradients."""

    def __init__(self, steps, factor, in_gradient):
        self.steps, self.factor, self.in_gradient = steps, factor, in_gradient
        self.models = []

    def on_setup_start(self, context):
        assert not any(model() for model in self.models), "an earlier start's model is alive"

    def on_train_start(self, context):
        self.models.append(weakref.ref(next(context.model[0].parameters())))
        state = context.train_state

        def spoil(model, inputs, output):
            if not (model.training and state.iteration + 1 in self.steps and output.ndim == 2):
                return output
            if not self.in_gradient:
                return output * self.factor
            output.register_hook(lambda grad: grad * self.factor)
            return output

        context.model[0].register_forward_hook(spoil)


def spoilt(flags, steps=(4,), factor=NAN, in_gradient=False):
    """The exit code, and the message."""
    try:
        train(flags, callbacks=[BadBatch(steps, factor, in_gradient)])
    except SystemExit as stop:
        return stop.code, str(stop.__cause__)
    return 0, ""


@pytest.fixture
def flags(corpus):
    return (
        f"--data-path {corpus} {DROPOUT} --num-layers 2 --global-batch-size 4 --train-iters 8 "
        "--save-interval 2 --eval-interval 3 --lr-decay-style linear --log-interval 1"
    )


def steps_in(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("iter_*"))


@pytest.mark.slow
def test_a_nan_stops_the_run_and_both_ways_on_give_the_skipping_run(flags, tmp_path):
    train(flags, f"--skip-batches 4 --save {tmp_path}/skipping")
    run = f"{flags} --auto-resume --keep-last-checkpoints 1 --save {tmp_path}"
    code, message = spoilt(f"{run}/a")
    assert code == 1 and "in step 4: its loss is nan" in message and "--skip-batches 4" in message
    assert "iter_0000002 is intact" in message and steps_in(tmp_path / "a") == [2]
    lines = map(json.loads, (tmp_path / "a/metrics.jsonl").read_text().splitlines())
    assert [line["step"] for line in lines if line["event"] == "train"] == [1, 2, 3]

    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for name, way_on in {"a": "--skip-batches 4", "b": "--max-rollbacks 1"}.items():
        assert spoilt(f"{run}/{name} {way_on}") == (0, "")
        assert weight_difference(tmp_path / name / LAST, tmp_path / "skipping" / LAST) == 0


@pytest.mark.parametrize(
    ("size", "layout", "step", "in_gradient", "on_te"),
    [
        (1, "", 4, False, False),
        (1, "--bf16", 1, False, False),
        (2, PP, 4, False, False),
        (2, "--use-megatron-fsdp", 4, False, False),
        (2, f"{SHARDED} --async-save --ema-decay 0.5", 5, True, False),
        (2, f"{PP} {SHARDED}", 4, False, True),
    ],
)
def test_a_rollback_gives_the_weights_of_a_run_that_skipped_the_batch(
    size, layout, step, in_gradient, on_te, flags, ranks, te_ranks, tmp_path
):
    ranks = te_ranks if on_te else ranks
    ranks.run(size, train, flags, layout, f"--skip-batches {step} --save {tmp_path}/skipping")
    flags += f" {layout} --max-rollbacks 1 --save {tmp_path}/run"
    assert ranks.run(size, spoilt, flags, [step], NAN, in_gradient) == [(0, "")] * size
    assert weight_difference(tmp_path / "run" / LAST, tmp_path / "skipping" / LAST) == 0
    (record,) = rollbacks.read(tmp_path / "run")
    assert (record.step, record.back_to, record.skipped) == (step, (step - 1) // 2 * 2, [step])


@pytest.mark.slow
def test_rollbacks_are_counted_across_starts_and_not_by_a_new_run(flags, tmp_path):
    flags += f" --save {tmp_path}"
    for _ in range(2):
        code, message = spoilt(f"{flags} --max-rollbacks 1", steps=(3, 7))
        assert code == 1 and "step 7" in message and "raise --max-rollbacks" in message
    assert spoilt(f"{flags} --max-rollbacks 2", steps=(3, 7)) == (0, "")
    assert [each.skipped for each in rollbacks.read(tmp_path)] == [[3], [7]]
    assert len(train(flags).losses) == 8 and rollbacks.read(tmp_path) == []


@pytest.mark.slow
def test_a_spike_skips_the_steps_before_it_too(flags, tmp_path):
    flags += " --save-interval 4"
    train(flags, f"--skip-batches 6-7 --save {tmp_path}/skipping")
    flags += f" --loss-spike-factor 2 --save {tmp_path}/run"
    assert "is above 2 times" in spoilt(flags, steps=[7], factor=3)[1]
    assert spoilt(f"{flags} --max-rollbacks 1 --rollback-skip-steps 2", [7], 3) == (0, "")
    assert weight_difference(tmp_path / "run" / LAST, tmp_path / "skipping" / LAST) == 0


@pytest.mark.parametrize("factor", [NAN, float("inf")])
@pytest.mark.slow
def test_without_the_check_a_bad_gradient_makes_no_update(factor, flags, tmp_path):
    flags += " --no-check-for-nan-in-loss-and-grad --grad-norm-skip-threshold 100 --train-iters 4"
    assert spoilt(f"{flags} --save-interval 1 --save {tmp_path}", [2, 4], factor, True) == (0, "")
    assert steps_in(tmp_path) == [1, 3, 4]
    assert weight_difference(tmp_path / "iter_0000004", tmp_path / "iter_0000003") == 0


def test_a_run_that_has_diverged_fails_and_keeps_its_checkpoint(flags, tmp_path):
    flags += f" --save {tmp_path} --auto-resume --keep-last-checkpoints 1"
    train(flags, "--train-iters 2")
    flags += " --no-check-for-nan-in-loss-and-grad --train-iters 20 --lr 1e30"
    code, message = spoilt(f"{flags} --override-opt-param-scheduler", steps=())
    assert code == 1 and "all had a NaN" in message and steps_in(tmp_path) == [2]


def test_weights_that_are_not_finite_are_never_saved(flags, tmp_path):
    class Ruin(Callback):
        def on_train_step_end(self, context):
            if context.train_state.iteration == 3:
                next(context.model[0].parameters()).data[-1] = torch.inf

    with pytest.raises(SystemExit, match="1") as stop:
        train(flags, f"--save {tmp_path} --keep-last-checkpoints 1", callbacks=[Ruin()])
    assert "after step 4 are not finite" in str(stop.value.__cause__) and steps_in(tmp_path) == [2]


@pytest.mark.slow
def test_megatrons_own_reruns_still_end_in_a_checkpoint_that_can_go_on(flags, tmp_path):
    flags += " --hidden-dropout 0 --attention-dropout 0"  # Its last run of the step draws numbers.
    train(flags, f"--skip-batches 4 --save {tmp_path}/skipping")
    typed = "--rerun-mode validate_results"
    flags += f" --auto-resume --save {tmp_path}"
    assert spoilt(f"{flags}/a {typed}")[0] == 16
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for name, mode in {"a": typed, "b": ""}.items():
        assert spoilt(f"{flags}/{name} {mode} --skip-batches 4") == (0, "")
        assert weight_difference(tmp_path / name / LAST, tmp_path / "skipping" / LAST) == 0


def test_the_first_version_of_the_record_is_read(tmp_path):
    golden = Path(__file__).with_name("rollbacks_v1.json")
    shutil.copy(golden, tmp_path / rollbacks.NAME)
    assert rollbacks.read(tmp_path) == [rollbacks.Rollback(7, "its loss is nan", 4, [6, 7])]
    (tmp_path / rollbacks.NAME).write_bytes(golden.read_bytes()[:40])
    with pytest.raises(UsageError, match="is damaged"):
        rollbacks.read(tmp_path)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--max-rollbacks 1", "needs --save"),
        ("--max-rollbacks 1 --save s --rerun-mode validate_results", "does not support"),
        ("--loss-spike-factor 1", "above 1"),
    ],
)
def test_mistakes(flags, expected):
    assert expected in " ".join(judged(flags).errors)


def test_a_rollback_to_the_start_takes_the_callers_state_back(flags, tmp_path):
    class Counter(Callback):
        steps = 0

        def on_train_step_end(self, context):
            self.steps += 1

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    flags += f" --train-iters 4 --save-interval 9 --max-rollbacks 1 --save {tmp_path}"
    train(flags, callbacks=[counter := Counter(), BadBatch([3], NAN, False)])
    assert counter.steps == 3


def test_a_step_whose_tokens_are_all_masked_is_no_divergence(flags):
    class MaskAll(Callback):
        def on_train_start(self, context):
            def mask(model, positional, named):
                named["loss_mask"] *= context.train_state.iteration != 1

            context.model[0].register_forward_pre_hook(mask, with_kwargs=True)

    record = train(flags, "--train-iters 3 --eval-iters 0", callbacks=[MaskAll()])
    assert len(record.losses) == 3 and record.gradient_norms[1] == 0


@pytest.mark.slow
def test_an_exit_at_a_step_without_an_update_still_saves(flags, tmp_path):
    flags += f" --no-check-for-nan-in-loss-and-grad --exit-interval 4 --save {tmp_path}"
    assert spoilt(flags)[0] == 0 and steps_in(tmp_path) == [2, 4]


@pytest.mark.slow
def test_a_users_own_script_ends_in_one_line(flags, tmp_path):
    flags += " --loss-spike-factor 1.0001 --lr 0 --train-iters 20"
    script = [sys.executable, ROOT / "docs/example/pretrain_gpt.py", *f"{TINY} {flags}".split()]
    (result,) = run_together(script)
    assert result.returncode == 1 and "error: the run diverged" in result.stdout
    assert "Traceback" not in result.stdout
