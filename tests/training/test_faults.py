"""Real processes, really killed. scripts/checks/inject_faults.py has many more seeds."""

import functools
import os
import signal

import pytest

from megatron_ext.checkpoints.folders import corruption_reason, steps_in, tracked_step
from scripts.checks.inject_faults import FLAGS, STEPS, Job, finish, kill_at_random
from tests.harness.processes import ROOT, TORCHRUN, free_port, run_together

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return functools.cache(lambda layout: finish(tmp_path_factory.mktemp("run") / "run", layout))


def is_intact(folder):
    return corruption_reason(steps_in(folder)[tracked_step(folder)]) is None


@pytest.mark.parametrize(
    ("layout", "seed"), [("one rank", 1), ("one rank", 3), ("data 2", 2), ("ZeRO-3, async", 4)]
)
def test_a_killed_run_ends_with_the_same_bits(layout, seed, unbroken, tmp_path):
    kill_at_random(tmp_path / "run", layout, seed)
    assert finish(tmp_path / "run", layout) == unbroken(layout)


def test_a_signal_saves_and_a_second_job_is_kept_out(unbroken, tmp_path):
    job = Job(tmp_path / "run", "one rank", "--exit-signal-handler --save-interval 100")
    job.reach(1)
    job.signal(0, signal.SIGSTOP)
    second = Job(tmp_path / "run", "one rank")
    assert second.end() == [2] and f"process {job.ranks[0].pid} on" in second.output
    job.signal(0, signal.SIGTERM)
    job.signal(0, signal.SIGCONT)
    assert job.end() == [0] and tracked_step(job.folder) < STEPS
    assert finish(job.folder, "one rank") == unbroken("one rank")


def test_a_full_disk_loses_nothing(tmp_path):
    folder = tmp_path / "run"
    assert Job(folder, "data 2", "--exit-interval 1").end() == [0, 0]
    job = Job(folder, "data 2", most_bytes=100_000)
    assert job.end() == [1, 1] and "Traceback" not in job.output
    assert "the save of step 3 failed: the disk refused a write" in job.output
    assert "iter_0000001 is intact" in job.output and is_intact(folder) and not job.is_saving


def test_a_killed_rank_ends_the_other(tmp_path):
    job = Job(tmp_path / "run", "data 2")
    job.reach(5)
    job.signal(1, signal.SIGKILL)
    assert job.end()[0] == 1 and "lost contact with another rank" in job.output
    assert "Traceback" not in job.output and is_intact(job.folder)


def test_a_stopped_rank_trips_the_heartbeat(tmp_path):
    job = Job(tmp_path / "run", "data 2", "--heartbeat-timeout 10")
    job.reach(5)
    job.signal(1, signal.SIGSTOP)
    job.ranks[0].join(60)
    assert job.end(0)[0] == 1 and "rank 0: error: no step has completed for 10 s" in job.output
    assert "megatron/training/training.py" in job.output and is_intact(job.folder)


DIES_ONCE = """
import os, signal
from megatron_ext.compat.imports import import_megatron
import_megatron()
from megatron.training.callbacks import Callback
from megatron_ext import pretrain

class Death(Callback):
    def on_train_step_end(self, context):
        is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        if is_first and context.train_state.iteration == 7 and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)

pretrain(callbacks=[Death()])
"""


def test_torchrun_recovers_alone(unbroken, tmp_path):
    (script := tmp_path / "dies_once.py").write_text(DIES_ONCE)
    launch = f"--master-port={free_port()} --nproc-per-node=2 --max-restarts=1".split()
    flags = f"{FLAGS} --use-distributed-optimizer --save {tmp_path}/run".split()
    environment = {"PYTHONPATH": os.fspath(ROOT)}
    (result,) = run_together([*TORCHRUN, *launch, script, *flags], environment=environment)
    assert result.returncode == 0 and "6 to 24" in result.stdout, result.stdout
    assert finish(tmp_path / "run", "data 2") == unbroken("data 2")
