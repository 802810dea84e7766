"""Which process this is, according to the flags and to whatever launched it."""

import re
from argparse import Namespace
from collections.abc import Container, Iterator, Mapping
from dataclasses import astuple, dataclass

from megatron_ext.errors import UsageError

Environment = Mapping[str, str]


@dataclass(frozen=True)
class Launcher:
    """The variables through which one kind of launcher describes a process."""

    name: str
    rank: str
    world_size: str
    local_rank: str
    local_world_size: str


TORCHRUN = Launcher("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
OPEN_MPI = Launcher(
    "Open MPI",
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
)
PMI = Launcher("PMI", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
SLURM = Launcher("SLURM", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE")

LAUNCHER_VARIABLES = [
    "TORCHELASTIC_RUN_ID",
    *(name for each in (TORCHRUN, OPEN_MPI, PMI, SLURM) for name in astuple(each)[1:]),
]

# SLURM numbers its own steps, such as salloc's interactive shell, from here up.
_FIRST_RESERVED_STEP = 0xFFFFFFF0


def _whole_number(env: Environment, variable: str) -> int | None:
    value = env.get(variable, "").strip()
    if value and not value.isdecimal():
        raise UsageError(f"the variable {variable} is {value!r}, not a whole number.")
    return int(value) if value else None


def require_numbers(env: Environment) -> None:
    """Megatron calls `int` on these while it builds its parser, even if they are empty."""
    for variable in (TORCHRUN.rank, TORCHRUN.world_size, TORCHRUN.local_rank):
        if variable in env and _whole_number(env, variable) is None:
            raise UsageError(f"the variable {variable} is empty. Give it a number, or unset it.")


def under_mpirun(env: Environment) -> bool:
    """If so, any variables of a SLURM step are those of mpirun's daemons, and vary by node."""
    return OPEN_MPI.rank in env or PMI.local_rank in env


def _in_shell_of_job(env: Environment) -> bool:
    """A batch script and salloc's shell have the variables of task 0, but no other task runs."""
    if (step := env.get("SLURM_STEP_ID")) is None:
        return env.get("ENVIRONMENT") == "BATCH"
    return not step.isdecimal() or int(step) >= _FIRST_RESERVED_STEP


def active_launchers(env: Environment) -> list[Launcher]:
    """The launchers whose variables describe this very process, and not one that started it."""
    if "TORCHELASTIC_RUN_ID" in env:
        return [TORCHRUN]
    launchers = [launcher for launcher in (OPEN_MPI, PMI) if launcher.rank in env]
    if SLURM.rank in env and not _in_shell_of_job(env) and not under_mpirun(env):
        launchers.append(SLURM)
    return [TORCHRUN, *launchers]


def _claims(env: Environment, quantity: str) -> Iterator[tuple[str, int]]:
    for launcher in active_launchers(env):
        variable = getattr(launcher, quantity)
        if variable == SLURM.world_size and "SLURM_STEP_NUM_TASKS" in env:
            variable = "SLURM_STEP_NUM_TASKS"
        if (value := _whole_number(env, variable)) is not None:
            yield variable, value


def _first_claim(env: Environment, quantity: str, default: int) -> int:
    return next((value for _, value in _claims(env, quantity)), default)


def fill_in_ranks(args: Namespace, typed: Container[str], env: Environment) -> None:
    for quantity, default in (("rank", 0), ("world_size", 1)):
        if getattr(args, quantity, None) is None:
            setattr(args, quantity, _first_claim(env, quantity, default))
    if "local_rank" not in typed:
        args.local_rank = _first_claim(env, "local_rank", 0)


def disagreements(flags: Mapping[str, int], env: Environment) -> Iterator[str]:
    """`flags` holds the rank and the world size, if the user typed them."""
    # Not the local rank: a script that shows each process one GPU rightly says that it is 0.
    for quantity in ("rank", "world_size"):
        claims = {f"{name}={value}": value for name, value in _claims(env, quantity)}
        if quantity in flags:
            claims = {
                f"--{quantity.replace('_', '-')} {flags[quantity]}": flags[quantity],
                **claims,
            }
        if len(set(claims.values())) > 1:
            yield (
                f"{' and '.join(claims)} disagree. Each counts processes, not nodes; "
                "leave out or unset the one that is wrong."
            )


def processes_on_this_node(env: Environment) -> int | None:
    if SLURM in active_launchers(env) and TORCHRUN.local_world_size not in env:
        tasks = env.get("SLURM_STEP_TASKS_PER_NODE") or env.get("SLURM_TASKS_PER_NODE", "")
        if count := tasks_on_node(tasks, _whole_number(env, "SLURM_NODEID") or 0):
            return count
    return _first_claim(env, "local_world_size", 0) or None


def tasks_on_node(tasks_per_node: str, node: int) -> int | None:
    """Reads SLURM's `4(x2),3`: four tasks on each of two nodes, then three on one."""
    for count, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", tasks_per_node):
        node -= int(nodes or 1)
        if node < 0:
            return int(count)
    return None
