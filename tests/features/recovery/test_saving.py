"""Saves in the background, and checkpoints whose bytes have changed."""

import os
import threading
from unittest import mock

import pytest
from megatron.training.callbacks import Callback

from megatron_ext.checkpoints.folders import corruption_reason, tracked_step
from megatron_ext.features.recovery import writer
from tests.harness.matrix import PP, SHARDED, TP
from tests.harness.runs import DROPOUT, LLAMA, attempt, train, weight_difference

LAST = "iter_0000005"


@pytest.fixture
def flags(corpus):
    return f"{LLAMA} {DROPOUT} --data-path {corpus} --num-layers 2 --global-batch-size 4"


def train_with_slow_writes(flags, folder):
    """A write begins only after the next update. Returns the tracked step after each step."""
    may_write, write, tracked = threading.Semaphore(0), writer.save, []

    def late(*arguments, **options):
        may_write.acquire(timeout=60)
        return write(*arguments, **options)

    class Release(Callback):
        def on_train_step_end(self, context):
            tracked.append(tracked_step(folder))
            assert sum(each.name == "checkpoint writer" for each in threading.enumerate()) <= 1
            if context.train_state.iteration in (2, 4):
                may_write.release()

    with mock.patch.object(writer, "save", late):
        train(flags, f"--async-save --save {folder}", callbacks=[Release()])
    return tracked


@pytest.mark.parametrize(
    ("size", "layout", "on_te"),
    [
        (1, "--bf16 --ema-decay 0.5 --verify-integrity", False),
        (2, SHARDED, False),
        (2, PP, False),
        (2, f"{TP} {SHARDED}", True),
    ],
)
def test_a_background_save_holds_its_own_step(
    size, layout, on_te, flags, ranks, te_ranks, tmp_path
):
    ranks = te_ranks if on_te else ranks
    flags += f" {layout} --save-interval 2"
    ranks.run(size, train, flags, f"--save {tmp_path}/waiting")
    tracked = ranks.run(size, train_with_slow_writes, flags, tmp_path / "run")[0]
    assert tracked[:3] == [None] * 3 and tracked[4] == 2
    assert tracked_step(tmp_path / "run") == 5 and not (tmp_path / "run/.saving").exists()
    ranks.run(size, train, flags, f"--load {tmp_path}/run --ckpt-step 2 --save {tmp_path}/resumed")
    assert weight_difference(tmp_path / "resumed" / LAST, tmp_path / "waiting" / LAST) == 0


def test_a_run_that_exits_publishes_its_last_save(flags, tmp_path):
    with pytest.raises(SystemExit, match="0"):
        train(flags, f"--async-save --save {tmp_path} --exit-interval 2")
    assert tracked_step(tmp_path) == 2 and not corruption_reason(tmp_path / "iter_0000002")


def test_a_background_write_that_fails_ends_the_run(flags, tmp_path):
    flags += f" --async-save --save {tmp_path} --save-interval 1 --keep-last-checkpoints 1"
    writes = iter([writer.save, mock.Mock(side_effect=OSError(28, os.strerror(28)))])
    with (
        mock.patch.object(writer, "save", lambda *each, **how: next(writes)(*each, **how)),
        pytest.raises(SystemExit, match="1") as stop,
    ):
        train(flags)
    assert "the save of step 2 failed: No space left" in str(stop.value.__cause__)
    assert tracked_step(tmp_path) == 1 and not corruption_reason(tmp_path / "iter_0000001")


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0x10
    path.write_bytes(content)


@pytest.mark.slow
def test_integrity_covers_every_file(flags, tmp_path):
    flags += " --train-iters 2 --verify-integrity --ema-decay 0.5 --patience 9 --eval-interval 1"
    train(flags, f"--save {tmp_path} --save-interval 1")
    step = tmp_path / "iter_0000002"
    hashed = (step / "integrity.json").read_text()
    files = {str(path.relative_to(step)) for path in step.rglob("*") if path.is_file()}
    assert {name for name in files if f'"{name}"' not in hashed} == {
        "integrity.json",
        "megatron_ext.json",
    }
    flip(step / "callbacks/EMA/__0_0.distcp")
    message = attempt(train, flags, f"--load {tmp_path}")
    assert "the bytes of callbacks/EMA/__0_0.distcp have changed" in message
    assert "refuses" not in message
    way_out = message.split("pass ")[1].removesuffix(" for this start.")
    assert len(train(flags, way_out).losses) == 1


def test_a_checkpoint_without_hashes_says_so(flags, tmp_path):
    train(flags, f"--train-iters 1 --save {tmp_path}")
    message = attempt(train, flags, f"--train-iters 1 --load {tmp_path} --verify-integrity")
    assert "saved without --verify-integrity" in message


@pytest.mark.parametrize("name", ["train_state.pt", "callbacks/Patience.json"])
@pytest.mark.slow
def test_a_changed_byte_in_a_small_file_tears_the_step(name, flags, tmp_path, capsys):
    flags += f" --train-iters 2 --patience 9 --eval-interval 1 --save {tmp_path} --save-interval 1"
    whole = train(flags)
    flip(tmp_path / "iter_0000002" / name)
    assert train(flags, "--auto-resume").losses == whole.losses[1:]
    assert f"the bytes of {name} have changed. Going back to step 1" in capsys.readouterr().err
