"""--auto-resume, and checkpoints that only some ranks see."""

from types import SimpleNamespace

import pytest

from megatron_ext.launch.shared_storage import unshared_checkpoint
from tests.harness.runs import TINY, train


def test_one_command_fine_tunes_first_and_continues_afterwards(ranks, corpus, tmp_path):
    data = f"--data-path {corpus}"
    ranks.run(1, train, data, f"--train-iters 1 --save {tmp_path}/base")
    flags = f"{data} --load {tmp_path}/base --finetune --no-load-optim"
    (whole,) = ranks.run(1, train, flags)
    flags += f" --save {tmp_path}/run --auto-resume"
    ranks.run(1, train_until_step_three, flags)
    (second,) = ranks.run(1, train, flags)
    assert second.losses == whole.losses[3:]


def train_until_step_three(flags):
    try:
        train(flags, "--exit-interval 3")
    except SystemExit as stop:
        assert not stop.code


def test_a_checkpoint_that_one_rank_lacks_is_named():
    meeting = SimpleNamespace(gather=lambda *_: ["iter_0000001", "iter_0000001", None])
    (problem,) = unshared_checkpoint(meeting, None)
    assert problem.startswith("rank 2 finds no checkpoint, and rank 0 finds iter_0000001")


def test_optimizer_state_that_cannot_be_loaded_is_refused(ranks, corpus, tmp_path, refusal):
    flags = f"--data-path {corpus} --train-iters 1"
    ranks.run(1, train, flags, f"--optimizer sgd --save {tmp_path}")
    resume = f"train {TINY} {flags} --load {tmp_path}"
    assert "was saved with --optimizer sgd" in refusal(resume)


@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer sgd",
        "--num-experts 2 --moe-layer-freq [0,0,1,1] --expert-model-parallel-size 2 "
        "--pipeline-model-parallel-size 2 --use-distributed-optimizer",
    ],
)
def test_unusual_optimizer_state_resumes_exactly(flags, ranks, corpus, tmp_path):
    size, flags = (
        1 + ("pipeline" in flags) + 2 * ("expert-model" in flags),
        f"{flags} --data-path {corpus}",
    )
    whole = ranks.run(size, train, flags, f"--save {tmp_path} --save-interval 2")[-1]
    rest = ranks.run(size, train, flags, f"--load {tmp_path} --ckpt-step 2")[-1]
    assert rest.losses == whole.losses[2:]
