"""Every kernel and feature on one GPU, against the CPU's result."""

from functools import partial

from tests.gpu_check.bench import Cell, difference_cell, is_installed
from tests.harness import workloads
from tests.harness.matrix import FEATURES, FULL_RECOMPUTE, MODELS, SHARDED, TOLERANCE
from tests.harness.runs import LLAMA, largest_difference, train, train_compiled

COLUMNS = ["largest difference from the CPU"]

HALF_TOLERANCE = 5e-2
WORKLOAD_TOLERANCE = 1e-3

# Long enough for several tiles of queries, with heads that flash attention and cuDNN take.
_LONG = """
    --seq-length 640 --max-position-embeddings 640 --kv-channels 64 --init-method-std 0.05
    --num-layers 2 --global-batch-size 2 --train-iters 2 --eval-iters 0
"""
_TORCH = "--transformer-impl torch"


def _training(model, on_gpu, bench, compiled=False):
    """The CPU's run is in fp32, on our kernels, and both start from one checkpoint."""
    if compiled and (lacking := bench.run(bench.gpu, _missing_compiler)):
        return [Cell(f"**no {lacking}**, so nothing here is compiled", True)]
    flags = f"{model} --data-path {bench.corpus} {_TORCH}"
    reference, start = _reference(bench, flags)
    record = bench.run(bench.gpu, train_compiled if compiled else train, flags, start, on_gpu)
    is_half = "--bf16" in on_gpu or "--fp16" in on_gpu
    difference = largest_difference(record, reference)
    return [difference_cell(difference, HALF_TOLERANCE if is_half else TOLERANCE)]


def _missing_compiler():
    from megatron_ext.launch.machine import Machine

    return Machine.detect().missing_compiler("cuda")


def _reference(bench, flags):
    if flags not in bench.references:
        folder = bench.folder / f"start-{len(bench.references)}"
        bench.run(bench.cpu, train, flags, f"--train-iters 1 --eval-iters 0 --save {folder}")
        start = f"--load {folder} --finetune"
        bench.references[flags] = bench.run(bench.cpu, train, flags, start), start
    return bench.references[flags]


def _workload(workload, bench):
    if workload is workloads.distillation and not is_installed("zstandard"):
        return [Cell("not run: it needs zstandard")]
    reference = bench.run(bench.cpu, workloads.numbers_of, workload, bench.inputs)
    numbers = bench.run(bench.gpu, workloads.numbers_of, workload, bench.inputs)
    return [difference_cell(workloads.largest_gap(numbers, reference), WORKLOAD_TOLERANCE)]


def rows(is_rehearsal):
    long, windowed = f"{LLAMA} {_LONG}", f"{LLAMA} {_LONG} --window-size 300,0"
    yield "llama", partial(_training, LLAMA, "")
    yield "llama, bf16", partial(_training, long, "--bf16")
    yield "llama, bf16, compiled", partial(_training, long, "--bf16", compiled=True)
    yield "llama, fp16", partial(_training, long, "--fp16 --loss-scale 1024")
    yield "llama, local", partial(_training, LLAMA, "--transformer-impl local")
    yield "llama, distributed optimizer", partial(_training, LLAMA, SHARDED)
    yield "llama, recomputed", partial(_training, LLAMA, FULL_RECOMPUTE)
    yield "long window, bf16", partial(_training, windowed, "--bf16")
    yield "documents, bf16", partial(_training, FEATURES["documents"], "--bf16")
    yield "deepseek", partial(_training, MODELS["deepseek"], "")
    yield "latent attention, bf16", partial(_training, MODELS["latent"], "--bf16")
    for workload in workloads.WORKLOADS:
        yield workload.__name__.replace("_", " "), partial(_workload, workload)
    for name, model in {**FEATURES, "packed-mtp": MODELS["packed-mtp"]}.items():
        if model != LLAMA:
            yield name, partial(_training, model, "")
    if is_installed("transformer_engine") and not is_rehearsal:
        on_te = "--transformer-impl transformer_engine --bf16"
        yield "llama on TE, bf16", partial(_training, long, on_te)
