"""What the page shows of a command before it starts: findings, a memory plan, and launch scripts.

It is what `check` and `plan` print, worked out in a helper process.
"""

import math
import multiprocessing
import shlex
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass

from megatron_ext.errors import UsageError

_GPUS_PER_NODE = 8


@dataclass
class Preview:
    errors: list[str]
    notices: list[str]
    processes: int = 1
    plan: str = ""
    command: str = ""
    config: str = ""
    slurm: str = ""


def _preview(words: list[str], skip_files: bool, gpu_memory_gb: str | None) -> Preview:
    # This runs in the helper process, which must set Megatron up before anything imports it.
    from megatron_ext.compat.imports import import_megatron

    import_megatron(["--device=cpu"])
    from megatron_ext.preflight.check import check
    from megatron_ext.preflight.planning.plan import plan
    from megatron_ext.preflight.planning.text import plan_lines

    try:
        findings = check([*words, "--skip-files"] if skip_files else words)
    except SystemExit:
        return Preview(["--help is for the command line."], [])
    plan_text = ""
    if gpu_memory_gb is not None:
        try:
            planned = plan([*words, f"--gpu-memory-gb={gpu_memory_gb}"])[0]
            plan_text = "\n".join(plan_lines(planned))
        except UsageError as error:
            if not findings.errors:  # Otherwise it would only repeat them.
                plan_text = str(error)
    if findings.errors:
        return Preview(findings.errors, findings.notices, plan=plan_text)
    world_size = findings.world_size or 1
    flags = shlex.join(shlex.split(findings.command or "")[1:])
    return Preview(
        errors=[],
        notices=findings.notices,
        processes=world_size,
        plan=plan_text,
        command=_torchrun(flags, world_size),
        config=findings.config or "",
        slurm=_slurm(flags, world_size),
    )


def _per_node(size: int) -> int:
    """The most ranks on a node that leave all nodes with equally many."""
    return size if size <= _GPUS_PER_NODE else math.gcd(size, _GPUS_PER_NODE)


def _torchrun(flags: str, size: int) -> str:
    if size == 1:
        return f"megatron-ext train {flags}"
    nodes = size // _per_node(size)
    launcher = f"torchrun --nproc-per-node {_per_node(size)}"
    if nodes > 1:
        launcher += f' --nnodes {nodes} --rdzv-backend c10d --rdzv-endpoint "$MASTER_ADDR"'
    return f"{launcher} -m megatron_ext train {flags}"


def _slurm(flags: str, size: int) -> str:
    saving = "" if "--save" in shlex.split(flags) else " --save checkpoints"
    return f"""#!/bin/bash
#SBATCH --nodes={size // _per_node(size)}
#SBATCH --ntasks-per-node={_per_node(size)}
#SBATCH --gpus-per-node={_per_node(size)}
#SBATCH --signal=TERM@600
srun megatron-ext train {flags}{saving} --auto-resume --exit-signal-handler
"""


class Previewer:
    """Checking a command patches Megatron and the environment, so it has a process of its own."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.pool.submit(_preview, ["--config=tiny"], True, None)  # Imports while the page loads.

    def __call__(self, words: list[str], skip_files: bool, gpu_memory_gb: str | None) -> Preview:
        try:
            return self.pool.submit(_preview, words, skip_files, gpu_memory_gb).result()
        except BrokenProcessPool:
            self._start()
            return Preview(["the check has crashed. The server's output may say why."], [])
