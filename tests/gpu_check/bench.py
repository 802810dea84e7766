"""What the stages share: a process on the CPU, one on the GPU, and the form of a row."""

import functools
import importlib.util
import os
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from tests.harness import workloads
from tests.harness.corpora import write_corpus
from tests.harness.ranks import Ranks

# Enough to compile, and little enough that a job which hangs leaves time for others.
_SECONDS_FOR_A_JOB = 240


class Bench:
    def __init__(self, folder, is_rehearsal):
        self.folder, self.is_rehearsal = folder, is_rehearsal
        self.cpu = Ranks(_hide_gpus)
        self.gpu = Ranks(_pretend_a_gpu if is_rehearsal else None)
        self.sharing = Ranks(_pretend_a_gpu if is_rehearsal else _share_a_gpu)
        """For layouts that have more ranks than this machine has GPUs."""
        self.deadline = float("inf")
        self.references = {}
        """What the CPU or one process has given, for the rows that compare with it."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cpu.stop()
        self.gpu.stop()
        self.sharing.stop()

    def seconds_left(self):
        return self.deadline - time.monotonic()

    @functools.cached_property
    def corpus(self):
        return self.run(self.cpu, write_corpus, self.folder / "corpus")

    @functools.cached_property
    def inputs(self):
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        self.run(self.cpu, workloads.prepare, folder)
        return folder

    def run(self, place, function, *arguments):
        timeout = min(self.seconds_left(), _SECONDS_FOR_A_JOB)
        return place.run(1, function, *arguments, timeout=timeout)[0]


def _hide_gpus():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _share_a_gpu():
    """NCCL refuses two ranks of one host on one GPU, so each poses as a host, over loopback."""
    os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def _pretend_a_gpu():
    from tests.te_on_cpu import gpu

    gpu.install()


def is_installed(module):
    return importlib.util.find_spec(module) is not None


@dataclass(frozen=True)
class Cell:
    text: str
    has_failed: bool = False


def difference_cell(difference, tolerance):
    if difference < tolerance:
        return Cell(f"{difference:.0e}")
    return Cell(f"**{difference:.0e}, above {tolerance:.0e}**", True)


def failure_cell(error):
    """One crash must not cost the rows after it. The log gets the whole story."""
    traceback.print_exception(error)
    if isinstance(error, TimeoutError):
        return Cell("**out of time**", True)
    last_line = str(error).strip().rpartition("\n")[2].replace("|", "/")
    kind = "refused" if "UsageError" in str(error) else "crashed"
    return Cell(f"**{kind}**: {last_line[:100]}", True)
