"""A run's state, whichever way it has ended, and its curves."""

import json
import math
import random
import signal
import subprocess
import sys

import pytest

from megatron_ext.errors import UsageError
from megatron_ext.ui import curves, runs, supervisor
from megatron_ext.ui.run_status import status_of


def step(number):
    return f" [date] iteration {number}/ 9 | elapsed time per iteration (ms): 2.0 | lm loss: 1 |\n"


def run_with(folder, log="", code=None, is_stopped=False, **record):
    record = {"version": 1, "flags": ["--lr=1"], "save": "s", "processes": [[1, "other"]], **record}
    (folder / "run.json").write_text(json.dumps(record))
    (folder / "log.txt").write_text(log)
    if code is not None:
        (folder / "exit.json").write_text(json.dumps({"version": 1, "rank": 1, "code": code}))
    if is_stopped:
        (folder / "stopped").touch()
    return runs.Run(folder)


SIGNALLED = step(3) + "[exiting program after receiving SIGTERM.] datetime"
CRASHED = "Traceback (most recent call last):\n[rank0]: torch.OutOfMemoryError: CUDA out of memory"


@pytest.mark.parametrize(
    ("log", "code", "is_stopped", "state", "reason", "detail"),
    [
        (step(9), 0, False, "finished", None, ""),
        (step(9), 0, True, "finished", None, ""),
        (step(3) + "stopping at step 3: no better", 0, False, "finished", None, ""),
        (step(9) + "error: cannot export.", 2, False, "failed", "message", "cannot export."),
        (CRASHED, 1, False, "failed", "message", "torch.OutOfMemoryError: CUDA out of memory"),
        (CRASHED, -6, False, "failed", "message", "torch.OutOfMemoryError: CUDA out of memory"),
        (step(3), -11, False, "failed", "aborted", "SIGSEGV (rank 1)"),
        (step(3), 16, False, "failed", "exit_code", "16"),
        (step(3), -9, False, "failed", "killed", "SIGKILL (rank 1)"),
        ("", -15, True, "stopped", "unsaved", ""),
        (SIGNALLED, 0, True, "stopped", None, ""),
        (SIGNALLED, 0, False, "stopped", "outside", "exiting program after receiving SIGTERM."),
        (step(3) + "error: the disk is full.", 1, True, "failed", "message", "the disk is full."),
        # Without a supervisor, as after a reboot or from an earlier release.
        (step(9), None, False, "finished", None, ""),
        (step(3), None, False, "failed", "vanished", ""),
        ("rank 1: error: lost contact", None, False, "failed", "message", "lost contact"),
    ],
)
def test_how_a_run_has_ended(log, code, is_stopped, state, reason, detail, tmp_path):
    status = status_of(run_with(tmp_path, log, code, is_stopped))
    assert (status.state, status.reason, status.detail) == (state, reason, detail)


def test_a_run_that_was_moved_has_its_own_checkpoints(tmp_path):
    """It is an earlier release's, whose last step is not in its log."""
    flags = ["--save=/old/a/saves", "--data-path=/old/ab/c", "--metrics-file=/old/a/metrics.jsonl"]
    run = run_with(tmp_path, "note: a remark.\n" + step(5), flags=flags, save="/old/a/saves")
    (tmp_path / "saves").mkdir()
    (tmp_path / "saves/latest_checkpointed_iteration.txt").write_text("9")
    assert run.record().flags[:2] == [f"--save={tmp_path}/saves", "--data-path=/old/ab/c"]
    assert (status_of(run).state, status_of(run).step) == ("finished", 9)
    assert run.notes() == ["a remark."]


def test_a_loss_that_has_become_nan_is_not_shown_as_its_last_number(tmp_path):
    lines = [{"event": "train", "step": 1, "loss": 2}, {"event": "train", "step": 2, "loss": None}]
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (curve,) = curves.curves_of([runs.Run(tmp_path)], "loss")
    assert curve.points == [(1, 2)] and math.isnan(curve.latest)


def test_an_earlier_start_does_not_count(tmp_path):
    earlier = step(7) + "error: old.\n"
    status = status_of(run_with(tmp_path, earlier + step(3), 1, log_start=len(earlier)))
    assert (status.step, status.reason) == (3, "exit_code")


def test_a_reused_process_number_and_a_newer_releases_run_are_not_signalled(tmp_path):
    assert run_with(tmp_path).living() == []
    run = run_with(tmp_path, version=2)
    with pytest.raises(UsageError, match="newer megatron_ext"):
        run.stop()
    assert status_of(run).state == "unreadable"


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1}', '{"version": 1, "processes": 3}'])
def test_a_damaged_record_does_not_stop_the_page(text, tmp_path):
    (tmp_path / "run.json").write_text(text)
    assert status_of(runs.Run(tmp_path)).state == "unreadable"


def test_a_name_that_is_taken_gets_a_number(tmp_path):
    for expected in ("a", "a-2", "a-3"):
        runs.unused_folder(tmp_path, "a").mkdir()
        assert (tmp_path / expected).is_dir()


def test_a_rank_that_fails_takes_the_others_with_it(tmp_path):
    rank = '[ "$RANK" = 1 ] && exit 3; exec sleep 600'
    words = [sys.executable, "-m", supervisor.__name__, tmp_path / "exit.json", "2"]
    # It returns only when all that share its output are gone.
    subprocess.run([*words, "bash", "-c", rank], capture_output=True, timeout=60, check=True)
    assert runs.Run(tmp_path).ending() == (1, 3)


def test_a_run_whose_folder_is_deleted_is_stopped(tmp_path):
    words = [sys.executable, "-m", supervisor.__name__, tmp_path / "exit.json", "1", "sleep", "600"]
    with (tmp_path / "log.txt").open("w") as log:
        (tmp_path / "log.txt").unlink()
        subprocess.run(words, stderr=log, timeout=60, check=True)
    assert runs.Run(tmp_path).ending() == (0, -signal.SIGTERM)


def test_a_runs_name_or_folder_stands_for_its_checkpoints(tmp_path):
    (tmp_path / "a").mkdir()
    run_with(tmp_path / "a", save="/saved")
    names = ["a", f"{tmp_path}/a", "b", "", "org/model"]
    assert [runs.model_path(tmp_path, name) for name in names] == ["/saved", "/saved", *names[2:]]


def test_ticks_enclose_any_range():
    generator = random.Random(0)
    for _ in range(2000):
        low = generator.choice([0, 1, -1]) * 10 ** generator.uniform(-12, 12)
        high = low + generator.choice([0, 1]) * 10 ** generator.uniform(-12, 12)
        ticks = curves.ticks(low, high)
        slack = (ticks[1] - ticks[0]) * 1e-6
        assert ticks[0] - slack <= low <= high <= ticks[-1] + slack and 2 <= len(ticks) <= 8
    assert curves.ticks(0, 2, least_gap=1) == [0, 1, 2]


def test_a_long_curve_keeps_its_spikes_and_its_ends():
    points = [(number, math.sin(number)) for number in range(50_000)]
    points[12_345] = (12_345, 99)
    kept = curves.thinned(points)
    assert len(kept) <= 602 and kept == sorted(kept)
    assert {points[0], points[12_345], points[-1]} <= set(kept)
