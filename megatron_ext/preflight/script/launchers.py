"""What each launcher would start, and on how many processes."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from megatron_ext.preflight.script import slurm
from megatron_ext.preflight.script.words import LauncherWords, last_number, read_words

Environment = Mapping[str, str]

_TORCHRUN_SWITCHES = "standalone m module no-python run-path use-env virtual-local-rank"
_MPI_SWITCHES = """
    allow-run-as-root oversubscribe tag-output timestamp-output report-bindings display-map
    display-allocation merge-stderr-to-stdout use-hwthread-cpus nooversubscribe pernode q quiet v
    verbose l prepend-rank genvall envall
"""
_DEEPSPEED_SWITCHES = """
    module no-python no-local-rank no-ssh no-ssh-check force-multi save-pid bind-cores-to-rank
    elastic-training
"""


@dataclass
class Launch:
    command: list[str]
    processes: int
    reason: str
    """Where the number of processes comes from, for the user."""
    variables: dict[str, str] = field(default_factory=dict)
    """What the first process gets."""
    trains_or_nothing: bool = False
    """Whether the command needs its other ranks, and so cannot run here even if it is no run."""


def torchrun(words: Sequence[str], env: Environment) -> Launch:
    asked = read_words(words, _TORCHRUN_SWITCHES.split())
    nodes = last_number(asked.value("nnodes", "nnode") or env.get("PET_NNODES")) or 1
    names = "nproc-per-node", "nproc-per-nod", "nproc-per", "nproc"
    per_node = env.get("PET_NPROC_PER_NODE", "1")
    if asked.has(*names):
        per_node = asked.value(*names) or ""
    # torchrun reads each word as a template, in which $$ stands for a dollar sign.
    asked.command[1:] = [Template(word).safe_substitute(local_rank=0) for word in asked.command[1:]]
    return _on_nodes("torchrun", asked, nodes, last_number(per_node), env)


def deepspeed(words: Sequence[str], env: Environment) -> Launch:
    asked = read_words(words, _DEEPSPEED_SWITCHES.split())
    slots = _slots_in(asked.value("hostfile", "H"))
    if included := asked.value("include", "i"):  # As in node1:0,1@node2:0,1
        slots = [each.count(",") + 1 if ":" in each else 0 for each in included.split("@")]
    nodes = asked.count("num-nodes") or len(slots) or 1
    gpus = asked.count("num-gpus", "num-accelerators") or max(slots, default=0)
    return _on_nodes("deepspeed", asked, nodes, gpus, env)


def _on_nodes(
    name: str, asked: LauncherWords, nodes: int, gpus: int | None, env: Environment
) -> Launch:
    """Without a number of GPUs, the launcher or the script would have counted a node's."""
    visible = [each for each in env.get("CUDA_VISIBLE_DEVICES", "").split(",") if each]
    gpus = gpus or len(visible) or last_number(env.get("SLURM_GPUS_ON_NODE"))
    per_node = gpus or slurm.USUAL_GPUS
    reason = f"{name}: {nodes} x {per_node}" + ("" if gpus else ", assuming that many GPUs a node")
    python = ["python", "-m"] if asked.has("m", "module") else ["python"]
    command = asked.command if asked.has("no-python") else [*python, *asked.command]
    variables = {"RANK": "0", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": str(per_node)}
    variables["WORLD_SIZE"] = str(nodes * per_node)
    return Launch(command, nodes * per_node, reason, variables, not asked.has("no-python"))


def srun(words: Sequence[str], env: Environment) -> Launch:
    asked = slurm.slurm_words(words)
    variables = slurm.step_variables(asked, env)
    variables |= _assignments((asked.value("export") or "").split(","))
    return Launch(asked.command, int(variables["SLURM_STEP_NUM_TASKS"]), "srun's tasks", variables)


def mpirun(words: Sequence[str], env: Environment) -> Launch:
    pairs = ["mca", "gmca", "prtemca", "pmixmca", "genv", "env"]
    asked = read_words(words, _MPI_SWITCHES.split(), pairs)
    slots = _slots_in(asked.value("hostfile", "machinefile", "f"))
    if hosts := asked.value("H", "host", "hosts"):
        slots = [last_number(host) or 1 for host in hosts.split(",")]
    nodes = len(slots) or last_number(env.get("SLURM_NNODES")) or 1
    mapped = re.match(r"ppr:(\d+):node", asked.value("map-by") or "")
    per_node = int(mapped[1]) if mapped else asked.count("N", "npernode", "ppn") or 0
    known = asked.count("np", "n", "c") or nodes * per_node or sum(slots)
    known = known or last_number(env.get("SLURM_NTASKS")) or 0
    processes = known or slurm.USUAL_GPUS

    variables = _assignments(["=".join(v) for n, v in asked.options if n in ("x", "genv", "env")])
    for name in ("RANK", "LOCAL_RANK", "NODE_RANK"):
        variables[f"OMPI_COMM_WORLD_{name}"] = "0"
    variables["OMPI_COMM_WORLD_SIZE"] = str(processes)
    variables["OMPI_COMM_WORLD_LOCAL_SIZE"] = str(max(1, processes // nodes))
    variables |= {"PMI_RANK": "0", "PMI_SIZE": str(processes)}
    reason = "mpirun's processes" if known else "assumed, since mpirun is given no number"
    return Launch(asked.command, processes, reason, variables)


def _assignments(words: Sequence[str]) -> dict[str, str]:
    return dict(word.split("=", 1) for word in words if re.match(r"\w+=", word))


def _slots_in(hostfile: str | None) -> list[int]:
    """For each host."""
    slots = []
    with suppress(OSError):
        text = Path(hostfile or os.devnull).read_text(errors="replace")
        for line in text.splitlines():
            if host := line.partition("#")[0].strip():
                found = re.search(r"(?:\sslots=|:)(\d+)", host)
                slots.append(int(found[1]) if found else 1)
    return slots


LAUNCHERS = {
    "torchrun": torchrun,
    "deepspeed": deepspeed,
    "srun": srun,
    "mpirun": mpirun,
    "mpiexec": mpirun,
}
