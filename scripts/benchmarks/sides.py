"""Times one side on one shape. Each runs in a process of its own, so that its memory is its own."""

import json
import statistics
from pathlib import Path
from typing import Any

import torch
from conversations import write_conversations
from libraries import MODELS, in_transformers
from memory import ActivationMeter, peak_bytes
from shapes import Shape, Side
from turns import Stopwatch, now

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
WARM_UP_STEPS = 3
_TYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def gemm_rates(precision: str) -> dict[str, tuple[float, float]]:
    """The best and median FLOP/s of a large matrix product, in each of torch's libraries."""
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
    rates: dict[str, list[float]] = {name: [] for name in products}
    for name, product in [*products.items()] * 20:
        start = now()
        product()
        rates[name].append(2 * size**3 / (now() - start))
    return {name: (max(each), statistics.median(each)) for name, each in rates.items()}


def _time_megatron(
    shape: Shape, flags: str, steps: int, watch: Stopwatch, meter: ActivationMeter, folder: Path
) -> float:
    """Returns the FLOPs of a step."""
    from megatron_ext import pretrain
    from megatron_ext.arguments.start_up import load_megatron_for

    words = [*shape.megatron_flags(folder), *flags.split(), f"--train-iters={steps}"]
    load_megatron_for(words)
    from megatron.training.callbacks import Callback

    class Clock(Callback):
        flops = 0.0

        def on_train_step_start(self, context: Any) -> None:
            watch.lap()
            meter.watch(context.model[0], len(watch.seconds) == WARM_UP_STEPS - 1)

        def on_train_end(self, context: Any) -> None:
            watch.lap()
            self.flops = context.train_state.num_floating_point_operations_so_far / steps

    clock = Clock()
    pretrain(words, callbacks=[clock])
    return clock.flops


def _time_library(
    shape: Shape, side: Side, steps: int, watch: Stopwatch, meter: ActivationMeter
) -> None:
    with torch.device(DEVICE):
        loss_of = MODELS[str(side.library)](shape)
    autocasts = shape.precision == "bf16" and side.has_fp32_weights
    if not autocasts:
        for parameter in loss_of.parameters():
            parameter.data = parameter.data.to(_TYPES[shape.precision])
    optimizer = torch.optim.AdamW(loss_of.parameters(), lr=1e-4, fused=True)
    micro_batches = shape.global_batch // shape.micro_batch
    size = shape.micro_batch, shape.sequence
    watch.lap()
    for step in range(steps):
        meter.watch(loss_of, step == WARM_UP_STEPS - 1)
        for _ in range(micro_batches):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=autocasts):
                loss = loss_of(torch.randint(shape.vocabulary, size, device=DEVICE))
            (loss / micro_batches).backward()
        torch.nn.utils.clip_grad_norm_(loss_of.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        watch.lap()


def _time_trl(
    shape: Shape, steps: int, watch: Stopwatch, meter: ActivationMeter, folder: Path
) -> None:
    """With its packing and its default loss. Its activation checkpointing is off, as ours is."""
    import datasets
    import transformers
    import trl

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **given: Any) -> None:
            watch.lap()
            meter.watch(given["model"], len(watch.seconds) == WARM_UP_STEPS - 1)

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
    watch.lap()


def run_side(
    shape: Shape, side: Side, steps: int, same_allocator: bool, watch: Stopwatch, result: Path
) -> None:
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
    flops = None
    if side.flags is not None:
        flops = _time_megatron(shape, side.flags, steps, watch, meter, result.parent)
    elif side.library == "trl":
        _time_trl(shape, steps, watch, meter, result.parent)
    else:
        _time_library(shape, side, steps, watch, meter)
    measurement = {
        "seconds": watch.seconds[WARM_UP_STEPS:],
        "peak_bytes": peak_bytes(DEVICE),
        "activation_bytes": meter.bytes,
        "flops": flops,
        "threads": torch.get_num_threads(),
        "allocator": "keeps freed memory" if keeps_memory else "default",
    }
    if launcher_rank() == 0:
        result.write_text(json.dumps(measurement))
