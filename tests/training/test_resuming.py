"""--auto-resume, and checkpoints that only some ranks see."""

from types import SimpleNamespace

from megatron_ext.training.sharing import unshared_checkpoint
from tests.harness.runs import train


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
