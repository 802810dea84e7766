"""Any layout and kernels train as one rank does, and a run resumes bit for bit."""

import json

import pytest

from tests.features.alignment.tiny import ONLINE, PLUGINS, align, flags_of, metrics
from tests.harness.matrix import PP, SHARDED, SP, TP
from tests.harness.runs import largest_difference, stored_weights, weight_difference

TASKS = ["reward", "dpo", "grpo", "ppo"]
LAST = "iter_0000005"
ADAM = "--optimizer adam --lr 1e-3 --clip-grad 1"
OVERLAPPED = f"{SHARDED} --overlap-grad-reduce --overlap-param-gather"


def three_ways(task, files):
    """With a validation, and over more than one rollout batch."""
    return f"{flags_of(task, files)} --train-iters 5 --split 3,1,0 --eval-interval 2 --lr 0.01"


@pytest.fixture(scope="module")
def alone(files, tmp_path_factory):
    found = {}

    def run(task, more=""):
        if (task, more) not in found:
            folder = tmp_path_factory.mktemp(task)
            found[task, more] = align(three_ways(task, files), more, f"--save {folder}"), folder
        return found[task, more]

    return run


@pytest.mark.parametrize(
    ("task", "layout", "on_te", "more"),
    [
        ("reward", "", False, ""),
        ("reward", PP, False, ""),
        ("reward", SP, True, ""),
        ("reward", PP, True, "--lora-rank 2"),
        ("dpo", TP, False, ""),
        ("dpo", PP, False, ""),
        ("dpo", PP, True, ""),
        ("dpo", SP, True, "--lora-rank 2"),
        ("dpo", OVERLAPPED, False, ADAM),
        ("grpo", TP, False, ""),
        ("grpo", OVERLAPPED, False, ADAM),
        ("grpo", TP, True, "--lora-rank 2"),
        ("ppo", "", False, ""),
        ("ppo", TP, True, ""),
        ("ppo", OVERLAPPED, True, ADAM),
        ("ppo", TP, False, "--lora-rank 2"),
    ],
)
def test_two_ranks_equal_one(task, layout, on_te, more, alone, files, ranks, te_ranks, tmp_path):
    """The rollouts are really sampled. Their seeds do not depend on the layout."""
    reference, folder = alone(task, more)
    pool = te_ranks if on_te else ranks
    flags = f"{three_ways(task, files)} {more} {layout} --save {tmp_path}"
    assert largest_difference(pool.run(2, align, flags)[-1], reference) < 1e-4
    assert weight_difference(tmp_path / LAST, folder / LAST) < (2e-4 if more == ADAM else 1e-5)
    ours, theirs = (metrics(each, "validation")[-1] for each in (tmp_path, folder))
    assert ours | {"time": 0} == pytest.approx(theirs | {"time": 0}, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "more"),
    [(task, "") for task in TASKS] + [("reward", "--lora-rank 2"), ("ppo", "--lora-rank 2 --bf16")],
)
def test_a_run_resumes_bit_for_bit(task, more, files, tmp_path):
    """Step 3 is in the middle of a rollout batch."""
    flags = f"{three_ways(task, files)} {ADAM} {more} --save-interval 1"
    whole = align(flags, f"--save {tmp_path}/whole")
    with pytest.raises(SystemExit, match="0"):
        align(flags, f"--save {tmp_path}/cut --exit-interval 3")
    resumed = align(flags, f"--save {tmp_path}/cut --auto-resume")
    assert resumed.losses == whole.losses[3:]
    assert weight_difference(tmp_path / "cut" / LAST, tmp_path / "whole" / LAST) == 0
    if task == "ppo":
        ours, theirs = (
            json.loads((tmp_path / run / LAST / "callbacks/PPOTargets.json").read_text())
            for run in ("cut", "whole")
        )
        assert ours == theirs and ours["kl_coefficient"] != 0.05 and ours["moments"][0] == 12
    if "lora" in more:
        names = stored_weights(tmp_path / "cut" / LAST)
        assert all("lora_" in name or name.startswith(("score.", "critic.")) for name in names)


@pytest.mark.parametrize("task", ONLINE)
def test_the_reference_moves_to_another_layout(task, files, ranks, tmp_path):
    flags = f"{three_ways(task, files)} --rollout-sampler {PLUGINS}:by_seed --save-interval 1"
    whole = align(flags, f"--save {tmp_path}/whole")
    again = f"--load {tmp_path}/whole --ckpt-step 1 {TP} --save {tmp_path}/moved"
    assert ranks.run(2, align, flags, again)[0].losses == pytest.approx(whole.losses[1:], abs=1e-5)
    assert metrics(tmp_path / "moved")[-1]["kl"] == pytest.approx(
        metrics(tmp_path / "whole")[-1]["kl"], abs=1e-4
    )
