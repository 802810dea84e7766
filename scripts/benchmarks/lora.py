"""Time a LoRA step beside PEFT's, and check that PEFT loads our adapter to the same logits."""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from megatron_ext import cli

RANK, LENGTH, BATCH, WARM_UP = 8, 256, 2, 2


def _result(seconds: list[float]) -> tuple[float, float]:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return statistics.median(seconds[WARM_UP:]), peak


def ours(model: str, folder: Path, steps: int) -> tuple[float, float]:
    from megatron_ext import pretrain
    from megatron_ext.files.metrics_reader import read_metrics, series

    sys.stdout = sys.stderr
    pretrain(
        f"""
        --pretrained-checkpoint {folder}/base --use-checkpoint-args --lora-rank {RANK} --mock-data
        --seq-length {LENGTH} --micro-batch-size {BATCH} --train-iters {steps} --lr 1e-3
        --log-interval 1 --eval-iters 0 --split 100,0,0 --save {folder}/run
        """.split()
    )
    _, rates = series(read_metrics(folder / "run"), "train", "tokens_per_second")
    return _result([LENGTH * BATCH / rate for rate in rates])


def _load(model: str | Path) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def theirs(model: str, folder: Path, steps: int) -> tuple[float, float]:
    import peft

    config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    adapted = peft.get_peft_model(_load(model), config).train()
    seconds = []
    trained = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-3, fused=True)
    for tokens in torch.randint(adapted.config.vocab_size, (steps, BATCH, LENGTH)):
        start = time.perf_counter()
        adapted(tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return _result(seconds)


@torch.no_grad()
def compare_logits(model: str, folder: Path) -> None:
    import peft

    from megatron_ext.inference.loading import open_checkpoint

    cli.main(["export-hf", f"{folder}/run", f"{folder}/merged"])
    cli.main(["export-hf", f"{folder}/run", f"{folder}/adapter", "--adapter"])
    tokens = torch.randint(40000, (2, 128), generator=torch.Generator().manual_seed(0))
    with open_checkpoint(folder / "run", "--device=cpu") as tuned:
        expected = tuned.logits(tokens)
    print(f"the base differs by {(_load(model)(tokens).logits - expected).abs().max():.1e}")
    adapted = peft.PeftModel.from_pretrained(_load(model), folder / "adapter")
    for name, other in (("PEFT", adapted), ("the merged export", _load(folder / "merged"))):
        print(f"{name} differs by {(other(tokens).logits - expected).abs().max():.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=WARM_UP + 5)
    options = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        context = multiprocessing.get_context("forkserver")
        # Started first, so that no side inherits this process's peak of memory.
        with context.Pool(1, maxtasksperchild=1) as pool:
            cli.main(["import-hf", options.model, f"{folder}/base"])
            for side in (ours, theirs):
                results[side] = pool.apply(side, (options.model, folder, options.steps))
        compare_logits(options.model, folder)
    for side, title in ((ours, "ours"), (theirs, "PEFT")):
        print(f"{title}: {results[side][0]:.2f} s a step, {results[side][1]:.2f} GB at the peak")
    speed, memory = (a / b for a, b in zip(results[ours], results[theirs], strict=True))
    print(f"{1 / speed:.2f} times as fast, in {memory:.2f} of the memory")


if __name__ == "__main__":
    main()
