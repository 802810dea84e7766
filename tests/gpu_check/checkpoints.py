"""Saving and resuming on one GPU, and checkpoints that move between it and a CPU."""

import re
import tempfile
from functools import partial
from pathlib import Path

import torch

from megatron_ext.cli import main
from tests.gpu_check.bench import Cell, difference_cell
from tests.harness.matrix import SHARDED
from tests.harness.runs import DROPOUT, LLAMA, train, update_error

COLUMNS = ["difference"]

_RUN = f"{LLAMA} --train-iters 3 --eval-iters 0 --transformer-impl torch"


def _saved(bench, place, flags):
    folder = Path(tempfile.mkdtemp(dir=bench.folder))
    flags = f"{_RUN} --data-path {bench.corpus} {flags} --save {folder} --save-interval 1"
    bench.run(place, train, flags)
    return folder


def _resume(first, second, flags, tolerance, bench):
    """The weights after the next update, against the unbroken run's, as a share of that update."""
    unbroken = _saved(bench, getattr(bench, first), flags)
    resumed = _saved(bench, getattr(bench, second), f"{flags} --load {unbroken} --ckpt-step 2")
    return [difference_cell(bench.run(bench.cpu, update_error, resumed, unbroken), tolerance)]


def _names_no_device(bench):
    folder = _saved(bench, bench.gpu, "--fp16 --initial-loss-scale 1024 --ema-decay 0.5")
    files = (path for path in folder.rglob("*") if path.is_file())
    naming = [path for path in files if re.search(rb"cuda:\d", path.read_bytes())]
    return [Cell(f"**{naming[0].name} does**", True) if naming else Cell("none does")]


def _logits_of(run):
    from megatron_ext.inference.loading import open_checkpoint

    with open_checkpoint(run) as model:
        return model.logits(torch.arange(32, device=model.device)[None]).cpu().numpy()


def _logits_of_export(run):
    import transformers

    main(["export-hf", str(run), f"{run}/export"])
    model = transformers.AutoModelForCausalLM.from_pretrained(run / "export")
    return model(torch.arange(32)[None]).logits.detach().numpy()


def _export(bench):
    run = _saved(bench, bench.gpu, "")
    ours, theirs = (
        bench.run(bench.gpu, _logits_of, run),
        bench.run(bench.cpu, _logits_of_export, run),
    )
    return [difference_cell(abs(ours - theirs).max(), 1e-3)]


def rows(is_rehearsal):
    # With lost moments the error is near 1. The rate lifts bf16's update above its rounding.
    yield "resume, with dropout", partial(_resume, "gpu", "gpu", DROPOUT, 1e-3)
    yield (
        "resume, bf16, sharded",
        partial(_resume, "gpu", "gpu", f"--bf16 --lr 1e-2 {SHARDED}", 0.1),
    )
    background = f"{DROPOUT} {SHARDED} --async-save --verify-integrity"
    yield "resume, saved in the background", partial(_resume, "gpu", "gpu", background, 1e-3)
    yield "export on a CPU: transformers' logits", _export
    yield "files that name a GPU", _names_no_device
    for optimizer, name in (("", ""), (SHARDED, ", sharded")):
        yield f"GPU to CPU{name}", partial(_resume, "gpu", "cpu", optimizer, 1e-2)
        yield f"CPU to GPU{name}", partial(_resume, "cpu", "gpu", optimizer, 1e-2)
