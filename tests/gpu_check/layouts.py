"""The parity matrix on each set of kernels that is installed, as a Markdown table."""

import argparse
import importlib.util
import os
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from megatron_ext.compat.imports import import_megatron
from tests.harness.corpora import write_corpus
from tests.harness.matrix import CASES, TOLERANCE, Matrix
from tests.harness.ranks import Ranks

# Vendors' kernels need half precision, in which the order of a sum shows.
BF16_TOLERANCE = 5e-2


@dataclass(frozen=True)
class Column:
    name: str
    module: str
    shared_flags: str
    """For both the single process and the layout."""
    own_flags: str = ""
    """For the layout alone."""
    only_with: str = ""
    never_with: tuple[str, ...] = ()
    compiled: bool = False

    @property
    def tolerance(self):
        return BF16_TOLERANCE if "--bf16" in self.shared_flags else TOLERANCE

    def applies_to(self, case):
        name = f"{case.model} {case.flags}"
        return self.only_with in name and not any(word in name for word in self.never_with)


TORCH = "--transformer-impl torch"
# Flux's kernels need larger matrices than the tests' models have.
WIDE = "--bf16 --hidden-size 512 --ffn-hidden-size 1024 --init-method-std 0.02"
COLUMNS = [
    Column("torch", "torch", TORCH),
    Column("torch, bf16, compiled", "triton", f"{TORCH} --bf16", only_with="dense", compiled=True),
    # From a checkpoint of our kernels, and against their run.
    Column(
        "TE against torch, bf16",
        "transformer_engine",
        f"{TORCH} --bf16",
        "--transformer-impl transformer_engine",
        never_with=("latent-lite",),  # Transformer Engine's has one norm more.
    ),
    Column("Flux, bf16", "flux", f"{TORCH} {WIDE}", "--parallel-linear-impl flux", "impl overlap"),
    Column("lightop", "lightop", TORCH, "--normalization LightopRMSNorm", "dense"),
]


def cell(matrix, column, case, devices):
    """The cell's text, and whether it is a failure."""
    if not column.applies_to(case):
        return "", False
    if case.processes > devices:
        return f"needs {case.processes} GPUs", False
    if "impl overlap" in case.flags:
        matrix.ranks.stop()  # Symmetric memory and Flux each expect processes that are new to them.
    try:
        difference = matrix.difference(case, column.own_flags, column.compiled)
    except (RuntimeError, TimeoutError, EOFError) as error:
        print(f"{case}, {column.name}: {error}")
        return "**refused**" if "UsageError" in str(error) else "**crashed**", True
    failed = difference >= column.tolerance
    return f"**{difference:.0e}**" if failed else f"{difference:.0e}", failed


@contextmanager
def logging_to(path):
    """Send all output to `path`, the ranks' too, and yield the real standard output."""
    with os.fdopen(os.dup(1), "w", buffering=1) as table, open(path, "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        yield table


def main():
    parser = argparse.ArgumentParser(prog="scripts/gpu_check.sh", description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    parser.add_argument("--log", default="gpu_check.log", help="where the runs' output goes")
    parser.add_argument("--cpu", action="store_true", help="rehearse on a machine without a GPU")
    parser.add_argument("--no-benchmark", action="store_true", help="stop after the matrix")
    options = parser.parse_args()
    cases = [case for case in CASES if options.only in str(case)]
    gpus = torch.cuda.device_count()
    if not cases:
        parser.error(f"no case has {options.only!r} in its name")
    if not gpus and not options.cpu:
        parser.error("torch finds no GPU. --cpu rehearses the check without one.")
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # TF32 would round fp32 products to 10 bits.
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # Ranks outlive a run, and CUDA reads it once.

    columns = [column for column in COLUMNS if importlib.util.find_spec(column.module)]
    machine = f"{gpus} x {torch.cuda.get_device_name()}, NCCL" if gpus else "CPU, gloo"
    apex = "with" if importlib.util.find_spec("amp_C") else "without"
    failures = 0
    with (
        logging_to(options.log) as table,
        tempfile.TemporaryDirectory() as folder,
        Ranks() as ranks,
    ):
        import_megatron()
        corpus = write_corpus(Path(folder, "corpus"))
        matrices = [
            Matrix(ranks, corpus, Path(folder, column.module), column.shared_flags)
            for column in columns
        ]
        print(f"{machine}, torch {torch.__version__}, {apex} Apex\n", file=table)
        print("| case |", *(f"{column.name} |" for column in columns), file=table)
        print("| --- " * (len(columns) + 1) + "|", file=table)
        for case in cases:
            cells = [
                cell(matrix, column, case, gpus or case.processes)
                for matrix, column in zip(matrices, columns, strict=True)
            ]
            failures += sum(failed for _, failed in cells)
            print(f"| {case} |", *(f"{text} |" for text, _ in cells), file=table)
        print(f"\n{failures} failed. The runs' output is in {options.log}.", file=table)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
