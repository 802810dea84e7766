"""Times one side on one shape. Each runs in a process of its own, so that its memory is its own."""

import itertools
import json
import time
from pathlib import Path
from typing import Any

import torch
from conversations import write_conversations
from libraries import MODELS, in_transformers
from memory import ActivationMeter, peak_bytes
from shapes import Shape, Side

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
WARM_UP_STEPS = 3
_TYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def gemm_rates(precision: str) -> dict[str, float]:
    """The best FLOP/s of a large matrix product, for each of torch's libraries on this device."""
    from megatron_ext.launch import host

    dtype = _TYPES[precision]
    if DEVICE == "cpu":
        host.share_cores(1)
        host.keep_freed_memory()
        if precision == "bf16" and not host.multiplies_natively(dtype):
            dtype = torch.float32
    size = 8192 if DEVICE == "cuda" else 2048
    left, right = torch.randn(2, size, size, dtype=dtype, device=DEVICE)
    products = {"torch.mm": lambda: torch.mm(left, right.T)}
    if DEVICE == "cpu" and torch.backends.mkldnn.is_available():
        linear = torch.ops.mkldnn._linear_pointwise
        products["oneDNN"] = lambda: linear(left, right, None, "none", [], "")
    best = dict.fromkeys(products, float("inf"))
    for name, product in [*products.items()] * 20:
        start = now()
        product()
        best[name] = min(best[name], now() - start)
    return {name: 2 * size**3 / seconds for name, seconds in best.items()}


def _time_megatron(
    shape: Shape, flags: str, steps: int, meter: ActivationMeter, folder: Path
) -> tuple[list[float], float | None]:
    from megatron_ext import pretrain
    from megatron_ext.arguments.start_up import load_megatron_for

    words = [*shape.megatron_flags(folder), *flags.split(), f"--train-iters={steps}"]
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
    autocasts = shape.precision == "bf16" and side.has_fp32_weights
    if not autocasts:
        for parameter in loss_of.parameters():
            parameter.data = parameter.data.to(_TYPES[shape.precision])
    optimizer = torch.optim.AdamW(loss_of.parameters(), lr=1e-4, fused=True)
    micro_batches = shape.global_batch // shape.micro_batch
    size = shape.micro_batch, shape.sequence
    ticks = [now()]
    for step in range(steps):
        meter.watch(loss_of, step == WARM_UP_STEPS - 1)
        for _ in range(micro_batches):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=autocasts):
                loss = loss_of(torch.randint(shape.vocabulary, size, device=DEVICE))
            (loss / micro_batches).backward()
        torch.nn.utils.clip_grad_norm_(loss_of.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ticks.append(now())
    return ticks, None


def _time_trl(
    shape: Shape, steps: int, meter: ActivationMeter, folder: Path
) -> tuple[list[float], float | None]:
    """With its packing and its default loss. Its activation checkpointing is off, as ours is."""
    import datasets
    import transformers
    import trl

    ticks: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **given: Any) -> None:
            meter.watch(given["model"], len(ticks) == WARM_UP_STEPS - 1)
            ticks.append(now())

    config = trl.SFTConfig(
        output_dir=str(folder),
        max_steps=steps,
        max_length=shape.sequence,
        packing=True,
        per_device_train_batch_size=shape.micro_batch,
        gradient_accumulation_steps=shape.global_batch // shape.micro_batch,
        gradient_checkpointing=False,
        bf16=False,  # That is autocast. In bf16, the weights themselves are.
        use_cpu=DEVICE == "cpu",
        save_strategy="no",
    )
    rows = datasets.Dataset.from_json(str(folder / "chats.jsonl"), cache_dir=str(folder))
    trainer = trl.SFTTrainer(
        in_transformers(shape).to(_TYPES[shape.precision]),
        config,
        train_dataset=rows.rename_column("response", "completion"),
        processing_class=transformers.PreTrainedTokenizerFast.from_pretrained(folder),
        callbacks=[Clock()],
    )
    trainer.train()
    return [*ticks, now()], None


def run_side(shape: Shape, side: Side, steps: int, same_allocator: bool, result: Path) -> None:
    from megatron_ext.errors import launcher_rank
    from megatron_ext.launch.host import keep_freed_memory, share_cores

    share_cores(shape.processes)
    tuned = same_allocator or "--transformer-impl torch" in (side.flags or "")
    keeps_memory = DEVICE == "cpu" and tuned and keep_freed_memory()
    if not side.compiles:
        torch.compiler.set_stance("force_eager")
    if shape.is_sft:
        write_conversations(shape, result.parent)
    meter = ActivationMeter(DEVICE)
    steps += WARM_UP_STEPS
    if side.flags is not None:
        ticks, flops = _time_megatron(shape, side.flags, steps, meter, result.parent)
    elif side.library == "trl":
        ticks, flops = _time_trl(shape, steps, meter, result.parent)
    else:
        ticks, flops = _time_library(shape, side, steps, meter)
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
