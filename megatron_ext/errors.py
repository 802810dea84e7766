"""How a user's mistake is raised and reported."""

import importlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

EXIT_CODE = 2

# How long other ranks leave rank 0 to report, before they conclude that it has nothing to say.
GRACE_SECONDS = 15

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


class Problem(str):
    """A message that knows which flags it is about, so that nothing has to read its words."""

    dests: frozenset[str]

    def __new__(cls, text: str, *dests: str) -> Self:
        problem = super().__new__(cls, text)
        problem.dests = frozenset(dests)
        return problem


class Omission(Problem):
    """A flag is missing or misspelt, so whatever else follows from that is not worth listing."""


def dests_of(problems: Iterable[str]) -> set[str]:
    return {dest for each in problems if isinstance(each, Problem) for dest in each.dests}


class UsageError(Exception):
    """One or more mistakes of the user's. Each names its flag or file, and the way out."""

    exit_code = EXIT_CODE

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(f"error: {problem}" for problem in self.problems)


class SharedUsageError(UsageError):
    """Mistakes that all ranks have agreed on, so only rank 0 reports them."""


class RunStopped(SharedUsageError):
    """All ranks have left the loop at one step, and so can close their process groups."""

    exit_code = 1


class Restart(RunStopped):
    """The same command, started again, will get past this. `pretrain` does that by itself."""


class RunFailure(UsageError):
    """A run has ended through no fault of its command or of our code, such as a full disk."""

    exit_code = 1


@contextmanager
def collecting(problems: list[str]) -> Iterator[None]:
    """Note a `UsageError`'s problems and carry on, so that all can be listed at once."""
    try:
        yield
    except UsageError as error:
        problems += [problem for problem in error.problems if problem not in problems]


def launcher_rank() -> int:
    """This process's rank, as far as it is known without parsing anything."""
    values = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), 0)


def print_notices(notices: list[str]) -> None:
    for notice in notices:
        print(f"note: {notice}", file=sys.stderr, flush=True)


@contextmanager
def reporting_mistakes() -> Iterator[None]:
    """Turn a `UsageError` into its message and exit code 2, the way argparse does."""
    try:
        yield
    except UsageError as error:
        rank = launcher_rank()
        if rank == 0:
            print(error, file=sys.stderr, flush=True)
        elif isinstance(error, RunFailure):
            print(f"rank {rank}: {error}", file=sys.stderr, flush=True)
        elif isinstance(error, SharedUsageError):
            time.sleep(1)  # The first rank to exit makes the launcher kill rank 0.
        else:
            # If rank 0 shares the mistake, it exits and the launcher ends us during this wait.
            time.sleep(GRACE_SECONDS)
            print(f"rank {rank}: {error}", file=sys.stderr, flush=True)
        raise SystemExit(error.exit_code) from error


def require(module: str, purpose: str, extra: str) -> Any:
    """Import an optional dependency."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"{purpose} needs {module.split('.')[0]}. Install the {extra} extra: "
            f"pip install '.[{extra}]' in megatron_ext's folder."
        ) from error
