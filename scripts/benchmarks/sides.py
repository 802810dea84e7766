"""Times one side on one shape. Each runs in a process of its own, so that its memory is its own."""

import itertools
import json
import time
from pathlib import Path
from typing import Any

import torch
from libraries import MODELS
from memory import ActivationMeter, peak_bytes
from shapes import Shape, Side

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
WARM_UP_STEPS = 3


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def gemm_rate() -> float:
    """The best bf16 FLOP/s of a large matrix product on this device."""
    size = 8192 if DEVICE == "cuda" else 2048
    left, right = torch.randn(2, size, size, dtype=torch.bfloat16, device=DEVICE)
    product, best = torch.empty_like(left), float("inf")
    for _ in range(20):
        start = now()
        torch.mm(left, right.T, out=product)
        best = min(best, now() - start)
    return 2 * size**3 / best


def _time_megatron(
    shape: Shape, flags: str, steps: int, meter: ActivationMeter
) -> tuple[list[float], float | None]:
    from megatron_ext import pretrain
    from megatron_ext.arguments.start_up import load_megatron_for

    words = [*shape.megatron_flags(), *flags.split(), f"--train-iters={steps}"]
    load_megatron_for(words)
    from megatron.training.callbacks import Callback

    class Clock(Callback):
        def __init__(self) -> None:
            self.ticks: list[float] = []
            self.flops = 0.0

        def on_train_step_start(self, context: Any) -> None:
            meter.watch(context.model[0], len(self.ticks) == WARM_UP_STEPS - 1)
            self.ticks.append(now())

        def on_train_end(self, context: Any) -> None:
            self.ticks.append(now())
            self.flops = context.train_state.num_floating_point_operations_so_far / steps

    clock = Clock()
    pretrain(words, callbacks=[clock])
    return clock.ticks, clock.flops


def _time_library(
    shape: Shape, side: Side, steps: int, meter: ActivationMeter
) -> tuple[list[float], float | None]:
    with torch.device(DEVICE):
        loss_of = MODELS[str(side.library)](shape)
    if not side.has_fp32_weights:
        for parameter in loss_of.parameters():
            parameter.data = parameter.data.bfloat16()
    optimizer = torch.optim.AdamW(loss_of.parameters(), lr=1e-4, fused=True)
    micro_batches = shape.global_batch // shape.micro_batch
    size = shape.micro_batch, shape.sequence
    ticks = [now()]
    for step in range(steps):
        meter.watch(loss_of, step == WARM_UP_STEPS - 1)
        for _ in range(micro_batches):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=side.has_fp32_weights):
                loss = loss_of(torch.randint(shape.vocabulary, size, device=DEVICE))
            (loss / micro_batches).backward()
        torch.nn.utils.clip_grad_norm_(loss_of.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ticks.append(now())
    return ticks, None


def run_side(shape: Shape, side: Side, steps: int, same_allocator: bool, result: Path) -> None:
    from megatron_ext.errors import launcher_rank
    from megatron_ext.launch.host import keep_freed_memory, share_cores

    share_cores(shape.processes)
    tuned = same_allocator or "--transformer-impl torch" in (side.flags or "")
    keeps_memory = DEVICE == "cpu" and tuned and keep_freed_memory()
    meter = ActivationMeter(DEVICE)
    if side.flags is None:
        ticks, flops = _time_library(shape, side, WARM_UP_STEPS + steps, meter)
    else:
        ticks, flops = _time_megatron(shape, side.flags, WARM_UP_STEPS + steps, meter)
    measurement = {
        "seconds": [end - start for start, end in itertools.pairwise(ticks[WARM_UP_STEPS:])],
        "peak_bytes": peak_bytes(DEVICE),
        "activation_bytes": meter.bytes,
        "flops": flops,
        "threads": torch.get_num_threads(),
        "allocator": "keeps freed memory" if keeps_memory else "default",
    }
    if launcher_rank() == 0:
        result.write_text(json.dumps(measurement))
