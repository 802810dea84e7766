"""What there is to copy: a checked command, as a line for a shell and as a SLURM script."""

import math
import shlex

from megatron_ext.arguments.settings import split_words
from megatron_ext.ui.setup.verdict import Verdict

_GPUS_PER_NODE = 8


def command_line(verdict: Verdict) -> str:
    size = verdict.processes
    if size == 1:
        return _in_lines("megatron-ext train", verdict.words)
    launcher = f"torchrun --nproc-per-node {_per_node(size)}"
    if size > _per_node(size):
        nodes = size // _per_node(size)
        launcher += f' --nnodes {nodes} --rdzv-backend c10d --rdzv-endpoint "$MASTER_ADDR"'
    return _in_lines(f"{launcher} -m megatron_ext train", verdict.words)


def slurm_script(verdict: Verdict) -> str:
    """The job saves before its time is up, and goes on when it is queued again."""
    size = verdict.processes
    saving = [] if verdict.save else ["--save=checkpoints"]
    resuming = [
        flag for flag in ("--auto-resume", "--exit-signal-handler") if flag not in verdict.words
    ]
    return f"""#!/bin/bash
#SBATCH --nodes={size // _per_node(size)}
#SBATCH --ntasks-per-node={_per_node(size)}
#SBATCH --gpus-per-node={_per_node(size)}
#SBATCH --signal=TERM@600
{_in_lines("srun megatron-ext train", verdict.words + saving + resuming)}
"""


def _per_node(size: int) -> int:
    """The most ranks on a node that leave all nodes with equally many."""
    return size if size <= _GPUS_PER_NODE else math.gcd(size, _GPUS_PER_NODE)


def _in_lines(program: str, words: list[str]) -> str:
    return " \\\n  ".join([program, *(shlex.join(each.words) for each in split_words(words))])
