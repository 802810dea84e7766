"""slurm.sh, against stand-ins for SLURM's commands."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.harness.processes import ROOT, free_port
from tests.launch.launchers import AWKWARD_WORDS, LAUNCH, SHORT_RUN, Recorder, launch, write_program

pytestmark = pytest.mark.slow

TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture(autouse=True)
def slurm(tmp_path, monkeypatch):
    """The folder of the stand-ins, and of their notes."""
    folder = tmp_path / "slurm"
    folder.mkdir()
    for name in ("sbatch", "srun", "scancel", "scontrol"):
        write_program(folder / name, Path(__file__).with_name("slurm_stand_in.py").read_text())
    os.environ.update(PATH=f"{folder}:{os.environ['PATH']}", STAND_IN_STATE=str(folder))
    monkeypatch.chdir(tmp_path)
    return folder


def run_to_time_limit(slurm, words, warn_after):
    """Send the job the warning that it asked for, once it has printed `warn_after`."""
    log = slurm / "log"
    with log.open("w") as file:
        command = [LAUNCH / "slurm.sh", *words]
        job = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + 200
        while warn_after not in log.read_text() or not (slurm / "tasks").exists():
            assert job.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        asked = json.loads((slurm / "job").read_text())
        assert "--requeue" in asked
        job.send_signal(signal.Signals["SIG" + re.fullmatch(r"B:(\w+)@\d+", asked["--signal"])[1]])
        return job.wait(200), log.read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)


def steps_in(output):
    return [int(step) for step in re.findall(r"iteration +(\d+)/", output)]


def test_a_warned_job_saves_is_requeued_and_goes_on(slurm):
    os.environ["MASTER_PORT"] = str(free_port())
    words = ["--ntasks=2", "--", *SHORT_RUN, "--save", "my run"]
    words += ["--train-iters", "9000", "--save-interval", "9000"]
    code, output = run_to_time_limit(slurm, words, warn_after="lm loss")
    assert code == 0, output
    assert "x data 2" in output
    saved = int(Path("my run", TRACKER).read_text())
    assert saved == steps_in(output)[-1]
    (slurm / "requeued").unlink()

    resumed = launch("slurm.sh", *words, "--exit-interval", saved + 1)
    assert resumed.returncode == 0, resumed.stdout
    assert steps_in(resumed.stdout) == [saved + 1]
    assert not (slurm / "requeued").exists()


@pytest.mark.parametrize(
    ("flags", "step", "code", "is_requeued"),
    [
        ("--save=run --load ./run/", 10, 0, True),
        ("--save run", 10, 1, False),
        ("--save run", 9, 0, False),
        ("", 10, 0, False),
    ],
    ids=["progress", "failure", "no progress", "nowhere to save"],
)
def test_only_a_clean_exit_after_progress_is_requeued(slurm, flags, step, code, is_requeued):
    Path("run").mkdir()
    Path("run", TRACKER).write_text("9")
    task = f"""if True:
        import pathlib, signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        print("training", flush=True)
        signal.sigwait([signal.SIGTERM])
        pathlib.Path("run/{TRACKER}").write_text("{step}")
        sys.exit({code})
    """
    os.environ["PYTHON"] = str(write_program(slurm / "task", task))
    assert run_to_time_limit(slurm, ["tiny", *flags.split()], warn_after="training")[0] == code
    assert (slurm / "requeued").exists() == is_requeued


def test_a_task_gets_the_words_as_typed(slurm):
    task, words = Recorder(slurm / "task"), ["tiny", *AWKWARD_WORDS, "--save", "a $b"]
    assert launch("slurm.sh", *words, PYTHON=task.path).returncode == 0
    added = ["--auto-resume", "--exit-signal-handler"]
    assert task.calls[0]["words"] == [str(ROOT / "pretrain_gpt.py"), "--config", *words, *added]


def test_containers_see_the_code_the_working_folder_and_the_checkpoints(slurm, tmp_path):
    task, apptainer = Recorder(slurm / "task"), Recorder(slurm / "apptainer")
    os.environ.update(PYTHON=str(task.path), CONTAINER_IMAGE="my image", CONTAINER_MOUNTS="/a:/b")
    mounts = "".join(f"{each}:{each}," for each in (ROOT, tmp_path, tmp_path / "run")) + "/a:/b"

    assert launch("slurm.sh", "tiny", "--save", "run").returncode == 0
    step = json.loads((slurm / "step").read_text())
    assert step["--container-image"] == "my image"
    assert (step["--container-mounts"], step["--container-workdir"]) == (mounts, str(tmp_path))

    launch("slurm.sh", "tiny", "--save", "run", CONTAINER_RUNTIME="apptainer", APPTAINER_ROCM=1)
    options = ["--rocm", "--bind", mounts, "--pwd", str(tmp_path)]
    inside = [str(task.path), *task.calls[0]["words"]]
    assert apptainer.calls[0]["words"] == ["exec", *options, "my image", *inside]


@pytest.mark.parametrize(
    ("flags", "environment", "message"),
    [
        ("--save a,b", {"CONTAINER_IMAGE": "image"}, "cannot be mounted"),
        ("", {"CONTAINER_IMAGE": "image", "CONTAINER_RUNTIME": "other"}, "not pyxis or apptainer"),
        ("--wandb-exp-name :", {}, "a second program"),
    ],
)
def test_mistakes_are_refused_before_the_job_is_queued(slurm, flags, environment, message):
    result = launch("slurm.sh", "tiny", *flags.split(), **environment)
    assert result.returncode == 2
    assert message in result.stdout
    assert not (slurm / "job").exists()
