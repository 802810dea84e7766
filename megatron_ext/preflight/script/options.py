"""The flags with which check, plan and rehearse read a launch script."""

from argparse import ArgumentTypeError
from dataclasses import dataclass
from typing import NoReturn

from megatron_ext.arguments.options import Options, option


def _only_typed(value: str) -> NoReturn:
    """`expansion.py` takes these flags out of the command line. No parser should meet one."""
    raise ArgumentTypeError("this works only on the command line of check, plan or rehearse")


@dataclass
class ScriptOptions(Options):
    """A launch script in place of flags: --script FILE [FLAGS] [-- ITS ARGUMENTS]."""

    script: str | None = option(None, type=_only_typed, metavar="FILE")
    """Run this bash script with stand-ins for torchrun, python, srun, mpirun and deepspeed, and
    take the flags, environment and world size of its training call. The script's other lines do
    run, on this machine, up to that call. Its arguments go last, after --. Typed flags beat its
    own."""

    script_call: int = option(1, type=_only_typed, metavar="N")
    """Which training call to read. Earlier ones succeed at once, without training."""

    script_timeout: float = option(60, type=_only_typed, metavar="SECONDS")
    """The seconds that the script has to reach that call."""
