"""The faster GPU kernels against the plain ones: the gradients of one step, in bf16."""

import io
from contextlib import redirect_stderr
from functools import partial

import numpy as np

from tests.gpu_check.bench import Cell, difference_cell
from tests.harness.matrix import FULL_RECOMPUTE
from tests.harness.runs import LATENT, LLAMA, train, train_compiled

COLUMNS = ["largest error of a weight's gradient"]

TOLERANCE = 5e-2
FP8_TOLERANCE = 0.3

_STEP = """
    --transformer-impl torch --bf16 --seq-length 384 --max-position-embeddings 384 --num-layers 2
    --hidden-size 64 --init-method-std 0.1 --global-batch-size 4 --train-iters 1 --eval-iters 0
"""
_LLAMA = f"{LLAMA} --kv-channels 64"
_YARN = "--position-embedding-type yarn --rotary-scaling-factor 4"
_DOCUMENTS = "--reset-attention-mask"
# In the first layer alone, where rounding cannot yet send a token to another expert.
_EXPERTS = f"{_LLAMA} --num-layers 1 --num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 32"

CASES = {
    "dense": _LLAMA,
    "tied, with biases": "--kv-channels 64",
    "gradients in bf16": f"{_LLAMA} --grad-reduce-in-bf16",
    "documents": f"{_LLAMA} {_DOCUMENTS}",
    "documents, fp16": f"{_LLAMA} {_DOCUMENTS} --fp16 --loss-scale 1024",
    "documents, recomputed": f"{_LLAMA} {_DOCUMENTS} --recompute-activations",
    "window": f"{_LLAMA} --window-size 100,0",
    "sinks in a window": f"{_LLAMA} --window-size 100,0 --softmax-type learnable",
    "latent attention on documents": f"{LATENT} {_DOCUMENTS}",
    "experts": _EXPERTS,
    "experts, all-to-all": f"{_EXPERTS} --moe-token-dispatcher-type alltoall",
    "experts with GELU": f"{_EXPERTS.replace('--swiglu', '')} --use-distributed-optimizer",
}
COMPILED_CASES = {
    "soft cap and sinks, compiled": f"{_LLAMA} {_DOCUMENTS} --attn-logit-softcapping 2 "
    "--softmax-type learnable",
}
WHOLE_LAYERS = {
    "whole layers": f"{_LLAMA} --qk-layernorm {_DOCUMENTS}",
    "whole layers, with biases": "--kv-channels 64 --recompute-activations",
    "whole layers, recomputed": f"{_LLAMA} {_YARN} {FULL_RECOMPUTE} --grad-reduce-in-bf16",
    "whole layers, with experts": f"{_EXPERTS} --moe-router-topk 8",  # No route can flip.
}
FP8_CASES = {
    "FP8": (_LLAMA, "--fp8-format hybrid"),
    "FP8, with biases": ("--kv-channels 64", "--fp8-format e4m3 --no-fp8-wgrad"),
}


def gradient_error(flags, is_compiled=False, fp8=""):
    """With the notes of the kernels that failed their proofs."""
    step = _STEP.replace("--bf16", "") if "--fp16" in flags else _STEP
    plain = train(step, flags, "--no-gpu-kernels").gradients
    with redirect_stderr(notes := io.StringIO()):
        fast = (train_compiled if is_compiled else train)(step, flags, fp8).gradients
    assert plain and plain.keys() == fast.keys()
    errors = [
        np.linalg.norm(fast[name] - each) / np.linalg.norm(each) for name, each in plain.items()
    ]
    failures = [line for line in notes.getvalue().splitlines() if "failed its check" in line]
    return float(np.max(errors)), failures


def _row(flags, is_compiled, fp8, bench):
    flags = f"{flags} --data-path {bench.corpus}"
    error, failures = bench.run(bench.gpu, gradient_error, flags, is_compiled, fp8)
    if failures:
        return [Cell(f"**{failures[0]}**", True)]
    return [difference_cell(error, FP8_TOLERANCE if fp8 else TOLERANCE)]


def rows(is_rehearsal):
    for name, flags in CASES.items():
        yield name, partial(_row, flags, False, "")
    for name, flags in WHOLE_LAYERS.items():
        yield name, partial(_row, flags, True, "")
    for name, (flags, fp8) in FP8_CASES.items():
        yield name, partial(_row, flags, False, fp8)
        yield f"{name}, compiled", partial(_row, flags, True, fp8)
    if not is_rehearsal:  # flex_attention has no backward pass on a CPU.
        for name, flags in COMPILED_CASES.items():
            yield name, partial(_row, flags, True, "")
