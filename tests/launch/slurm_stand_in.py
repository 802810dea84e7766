"""sbatch, srun, scancel and scontrol for one node, as their manuals describe them."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

STATE = Path(os.environ["STAND_IN_STATE"])


def split_options(words):
    """Options must be written as `--name=value`."""
    count = next(index for index, word in enumerate(words) if not word.startswith("--"))
    return dict(word.partition("=")[::2] for word in words[:count]), words[count:]


def sbatch(words):
    """Becomes the job, in place of queueing it."""
    options, (script, *arguments) = split_options(words)
    copy = shutil.copy(script, STATE / "slurm_script")
    directives = dict(re.findall(r"^#SBATCH (--[\w-]+)=?(.*)", Path(copy).read_text(), re.M))
    (STATE / "job").write_text(json.dumps(directives | options))
    tasks = options.get("--ntasks", "1")
    os.environ.update(
        ENVIRONMENT="BATCH",
        SLURM_JOB_ID=str(os.getpid()),
        SLURM_JOB_NODELIST="localhost",
        SLURM_NNODES="1",
        SLURM_NTASKS=tasks,
        SLURM_TASKS_PER_NODE=tasks,
        SLURM_NODEID="0",
        SLURM_PROCID="0",
        SLURM_LOCALID="0",
    )
    os.execv(copy, [copy, *arguments])


def srun(words):
    options, command = split_options(words)
    (STATE / "step").write_text(json.dumps(options))
    count = os.environ["SLURM_NTASKS"]
    step = os.environ | {
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_STEP_NUM_TASKS": count,
        "SLURM_STEP_TASKS_PER_NODE": count,
    }
    tasks = [
        subprocess.Popen(command, env=step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank})
        for rank in map(str, range(int(count)))
    ]
    (STATE / "tasks.new").write_text(" ".join(str(task.pid) for task in tasks))
    (STATE / "tasks.new").rename(STATE / "tasks")
    codes = [task.wait() for task in tasks]
    sys.exit(max(128 - code if code < 0 else code for code in codes))


def scancel(words):
    """With a signal and no other option, it reaches the steps but not the batch script."""
    options, jobs = split_options(words)
    assert jobs == [os.environ["SLURM_JOB_ID"]]
    for task in (STATE / "tasks").read_text().split():
        os.kill(int(task), signal.Signals[f"SIG{options['--signal']}"])


def scontrol(words):
    assert words == ["requeue", os.environ["SLURM_JOB_ID"]]
    (STATE / "requeued").touch()


if __name__ == "__main__":
    commands = {each.__name__: each for each in (sbatch, srun, scancel, scontrol)}
    commands[Path(sys.argv[0]).name](sys.argv[1:])
