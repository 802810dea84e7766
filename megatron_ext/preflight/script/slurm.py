"""The variables that SLURM would give a batch script and its tasks."""

import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress

from megatron_ext.preflight.script.words import LauncherWords, last_number, read_words

USUAL_GPUS = 8

_SWITCHES = """
    l label u unbuffered v vv vvv verbose K kill-on-bad-exit k no-kill O overcommit Q quiet s
    oversubscribe exclusive overlap exact pty E preserve-env requeue no-requeue parsable wait-all
    container-writable container-readonly container-remap-root no-container-remap-root
    container-mount-home no-container-mount-home container-entrypoint no-container-entrypoint
"""


def slurm_words(words: Sequence[str]) -> LauncherWords:
    """Of srun or sbatch."""
    return read_words(words, _SWITCHES.split(), short="ACGJNcenoptw")


def headers(script: str) -> list[tuple[str, list[str]]]:
    """The options in a script's #SBATCH lines. SLURM reads none after the first command."""
    options = []
    for line in map(str.strip, script.splitlines()):
        if line and not line.startswith("#"):
            break
        if line.startswith("#SBATCH"):
            with suppress(ValueError):  # An open quote. It is in no size.
                options += slurm_words(shlex.split(line[len("#SBATCH") :], comments=True)).options
    return options


def expects_a_job(script: str) -> bool:
    """A script that only has defaults, as in ${SLURM_NNODES:-4}, keeps them."""
    return bool(headers(script) or re.search(r"\$SLURM_|\$\{SLURM_\w+(\}|:?\?)", script))


def job_variables(asked: LauncherWords, env: Mapping[str, str]) -> dict[str, str]:
    """Where nothing asks for a size, an exported SLURM_NNODES or SLURM_GPUS_ON_NODE gives it."""
    gpus = asked.count("gpus-per-node", "gres")
    all_gpus = asked.count("gpus", "G")
    tasks = asked.count("ntasks", "n")
    tasks_per_node = asked.count("ntasks-per-node", "tasks-per-node")
    nodes = asked.count("nodes", "N")
    if not nodes and tasks and tasks_per_node:
        nodes = math.ceil(tasks / tasks_per_node)
    nodes = nodes or last_number(env.get("SLURM_NNODES")) or 1
    tasks = tasks or nodes * (tasks_per_node or 1)
    tasks_per_node = tasks_per_node or math.ceil(tasks / nodes)
    if not gpus and all_gpus:
        gpus = math.ceil(all_gpus / nodes)
    gpus = gpus or tasks_per_node * (asked.count("gpus-per-task") or 0)
    gpus = gpus or last_number(env.get("SLURM_GPUS_ON_NODE")) or USUAL_GPUS
    # Loopback addresses, so that a script that looks a node up or calls it stays on this machine.
    hosts = ",".join(f"127.0.{node // 250}.{node % 250 + 1}" for node in range(min(nodes, 4000)))
    values = {
        "JOB_ID JOBID ARRAY_JOB_ID": 0,  # No real job has it.
        "JOB_NAME": asked.value("job-name", "J") or "job",
        "JOB_PARTITION": asked.value("partition", "p") or "batch",
        "JOB_ACCOUNT": asked.value("account", "A") or "account",
        "CLUSTER_NAME": "cluster",
        "NNODES JOB_NUM_NODES": nodes,
        "NODELIST JOB_NODELIST": hosts,
        "NTASKS NPROCS": tasks,
        "NTASKS_PER_NODE": tasks_per_node,
        "TASKS_PER_NODE": f"{tasks_per_node}(x{nodes})" if nodes > 1 else tasks_per_node,
        "GPUS_ON_NODE GPUS_PER_NODE": gpus,
        "GPUS": gpus * nodes,
        "JOB_GPUS": ",".join(map(str, range(min(gpus, 64)))),
        "CPUS_PER_TASK CPUS_ON_NODE": asked.count("cpus-per-task", "c") or 1,
        "PROCID LOCALID NODEID": 0,
        "SUBMIT_DIR": os.getcwd(),
        "SUBMIT_HOST LAUNCH_NODE_IPADDR": "127.0.0.1",
    }
    if array := re.match(r"\d+", asked.value("array", "a") or ""):
        values["ARRAY_TASK_ID"] = env.get("SLURM_ARRAY_TASK_ID", array[0])
    variables = {f"SLURM_{name}": str(values[names]) for names in values for name in names.split()}
    return variables | {"SLURMD_NODENAME": "127.0.0.1"}


def step_variables(asked: LauncherWords, env: Mapping[str, str]) -> dict[str, str]:
    """Those of srun's first task. A size that srun does not give is the job's."""
    job = job_variables(asked, env)
    if "SLURM_JOB_ID" in env:
        job |= {name: env[name] for name in job if name in env}
    nodes = asked.count("nodes", "N") or last_number(job["SLURM_NNODES"]) or 1
    tasks = asked.count("ntasks", "n")
    if not tasks and asked.has("nodes", "N", "ntasks-per-node", "tasks-per-node"):
        per_node = asked.count("ntasks-per-node", "tasks-per-node")
        tasks = nodes * (per_node or last_number(job["SLURM_NTASKS_PER_NODE"]) or 1)
    tasks = tasks or last_number(job["SLURM_NTASKS"]) or 1
    step = dict.fromkeys(["SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"], str(tasks))
    step |= dict.fromkeys(["SLURM_NNODES", "SLURM_STEP_NUM_NODES"], str(nodes))
    return job | step | {"SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": job["SLURM_JOB_NODELIST"]}
