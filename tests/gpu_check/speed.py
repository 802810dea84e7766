"""Tokens per second, MFU and peak memory of a Llama of 1.2B, beside what `plan` expects."""

import json
import statistics
import subprocess
import sys
from functools import partial

import torch

from tests.gpu_check.bench import Cell
from tests.harness.processes import ROOT

BENCHMARKS = ROOT / "scripts/benchmarks"
sys.path.append(str(BENCHMARKS))
from shapes import GPU_SHAPES  # noqa: E402
from training import sides_of  # noqa: E402

COLUMNS = ["tokens/s", "MFU", "peak GiB", "plan's GiB"]

_GIB = 2**30


def _expectations(words, gpu_name):
    """What `plan` says of a GPU, and that GPU's peak FLOP/s if it is known."""
    from megatron_ext.preflight.planning.plan import plan
    from megatron_ext.training.metrics import peak_of

    tflops = peak_of(gpu_name)
    return plan([*words, "--world-size=1", "--transformer-impl=torch"])[0], tflops and tflops * 1e12


def _side(shape_name, index, bench):
    shape, side = GPU_SHAPES[shape_name], sides_of(shape_name)[index]
    gpu_name = "H100" if bench.is_rehearsal else torch.cuda.get_device_name()
    planned, peak_flops = bench.run(bench.cpu, _expectations, shape.megatron_flags(), gpu_name)
    result = bench.folder / f"side-{index}.json"
    command = [sys.executable, BENCHMARKS / "training.py", shape_name, f"--side={index}"]
    try:
        subprocess.run([*command, f"--result={result}"], check=True, timeout=bench.seconds_left())
    except subprocess.TimeoutExpired as error:
        raise TimeoutError from error
    measured = json.loads(result.read_text())
    seconds = statistics.median(measured["seconds"])
    memory = planned["memory"].get(side.name)
    return [
        Cell(f"{shape.global_batch * shape.sequence / seconds:,.0f}"),
        Cell(f"{planned['flops_per_step'] / seconds / peak_flops:.1%}" if peak_flops else ""),
        Cell(f"{measured['peak_bytes'] / _GIB:.2f}"),
        Cell(f"{memory['peak'] / _GIB:.2f}" if memory else ""),
    ]


def rows(is_rehearsal):
    shape_name = "toy" if is_rehearsal else "llama-1b"
    for index, side in enumerate(sides_of(shape_name)):
        yield f"{shape_name}, {side.name}", partial(_side, shape_name, index)
