"""The parity matrix over NCCL, on each set of kernels that is installed."""

import os
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import torch

from tests.gpu_check.bench import Cell, difference_cell, failure_cell, is_installed
from tests.harness.matrix import CASES, TOLERANCE, Matrix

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

    @property
    def tolerance(self):
        return BF16_TOLERANCE if "--bf16" in self.shared_flags else TOLERANCE

    def applies_to(self, case):
        name = f"{case.model} {case.flags}"
        return self.only_with in name and not any(word in name for word in self.never_with)


TORCH = "--transformer-impl torch"
# Flux's kernels need larger matrices than the tests' models have.
WIDE = "--bf16 --hidden-size 512 --ffn-hidden-size 1024 --init-method-std 0.02"
KERNELS = [
    Column("torch", "torch", TORCH),
    Column("torch, bf16", "triton", f"{TORCH} --bf16"),  # With the faster GPU kernels.
    # From a checkpoint of our kernels, and against their run.
    Column(
        "TE against torch, bf16",
        "transformer_engine",
        f"{TORCH} --bf16",
        "--transformer-impl transformer_engine",
        never_with=("packed-mtp --context", "window --context"),  # Refused: it would be wrong.
    ),
    Column("Flux, bf16", "flux", f"{TORCH} {WIDE}", "--parallel-linear-impl flux", "impl overlap"),
    Column("lightop", "lightop", TORCH, "--normalization LightopRMSNorm", "dense"),
]


_INSTALLED = [column for column in KERNELS if is_installed(column.module)]
COLUMNS = [column.name for column in _INSTALLED]


def _cell(column, case, bench):
    if not column.applies_to(case):
        return Cell("")
    ranks, flags = bench.gpu, column.own_flags
    shares_a_gpu = case.processes > torch.cuda.device_count() and not bench.is_rehearsal
    if shares_a_gpu:
        ranks, flags = bench.sharing, f"{flags} --external-gpu-device-mapping"
    if column not in bench.references:
        corpus, folder = bench.corpus, bench.folder / column.module
        bench.references[column] = Matrix(bench.gpu, corpus, folder, column.shared_flags)
    if "impl overlap" in case.flags:
        ranks.stop()  # Symmetric memory and Flux each expect processes that are new to them.
    try:
        difference = bench.references[column].difference(case, flags, ranks=ranks)
    except (RuntimeError, TimeoutError, EOFError) as error:
        return failure_cell(error)
    cell = difference_cell(difference, column.tolerance)
    return replace(cell, text=f"{cell.text}, on one GPU") if shares_a_gpu else cell


def _row(case, bench):
    """Ranks outlive a run, and CUDA reads the variable once, so it is set as a run would set it."""
    overlaps = "impl overlap" in case.flags
    with mock.patch.dict(os.environ, {} if overlaps else {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}):
        cells = [_cell(column, case, bench) for column in _INSTALLED]
    if overlaps:
        bench.gpu.stop()
        bench.sharing.stop()
    return cells


def rows(is_rehearsal):
    for case in CASES:
        yield str(case), partial(_row, case)
