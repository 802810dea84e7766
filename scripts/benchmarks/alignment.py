"""Time DPO and GRPO steps beside TRL's, on a CPU in fp32. It needs: pip install trl"""

import argparse
import json
import random
import resource
import statistics
import sys
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

from turns import Stopwatch, take_turns, turns_of

WARM_UP = 3
PAIRS = 4
PROMPTS, GROUP, NEW_TOKENS = 4, 8, 16
MICRO_BATCH = 16
BETA = 0.05
RATE = 1e-6


def letters(completions: list[str], **_: Any) -> list[float]:
    return [float(text.count("e")) for text in completions]


def rows_for(task: str, steps: int) -> list[dict[str, str]]:
    """One epoch's. Their lengths vary, as real ones do."""
    draw = random.Random(0)
    words = Path(__file__).with_name("questions.txt").read_text().split()

    def text(fewest: int, most: int) -> str:
        return "".join(f" {word}" for word in draw.choices(words, k=draw.randint(fewest, most)))

    if task == "grpo":
        return [{"prompt": text(4, 16)} for _ in range(steps * PROMPTS)]
    return [
        {"prompt": text(10, 50), "chosen": text(10, 80), "rejected": text(10, 80)}
        for _ in range(steps * PAIRS)
    ]


def ours(task: str, model: str, steps: int, watch: Stopwatch, folder: Path) -> float:
    """Returns the seconds that DPO has spent beforehand on the reference of a step's pairs."""
    from megatron_ext import pretrain
    from megatron_ext.compat.imports import import_megatron

    import_megatron()
    from megatron.training.callbacks import Callback

    class Laps(Callback):
        def on_data_init_start(self, context: Any) -> None:
            self.passes = Stopwatch(takes_turns=False)
            self.hook = context.model[0].register_forward_pre_hook(lambda *_: self.passes.lap())

        def on_train_start(self, context: Any) -> None:
            self.hook.remove()
            self.passes.lap()
            watch.lap()

        def on_train_step_end(self, context: Any) -> None:
            watch.lap()

    (folder / "rows.json").write_text(json.dumps(rows_for(task, steps)))
    flags = f"--task {task} --hf-model {model} --data-path {folder}/rows.json --lr {RATE}"
    if task == "dpo":
        flags += f" --micro-batch-size {PAIRS} --global-batch-size {PAIRS}"
    else:
        flags += f"""
            --grpo-prompts-per-step {PROMPTS} --grpo-group-size {GROUP} --grpo-iterations 1
            --grpo-kl-beta {BETA} --rollout-max-new-tokens {NEW_TOKENS}
            --micro-batch-size {MICRO_BATCH} --reward-function {__file__}:letters
        """
    pretrain([*flags.split(), "--plain-text"], callbacks=[laps := Laps()])
    return statistics.fmean(laps.passes.seconds[WARM_UP:] or [0])


def theirs(task: str, model: str, steps: int, watch: Stopwatch, folder: Path) -> float:
    import datasets
    import transformers
    import trl

    from megatron_ext.launch.host import keep_freed_memory

    class Laps(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            watch.lap()

        on_train_begin = on_step_end

    keep_freed_memory()
    settings = {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "disable_dropout": True,
        "learning_rate": RATE,
        "max_steps": steps,
        "save_strategy": "no",
        "report_to": [],
        "model_init_kwargs": {"dtype": "float32"},
    }
    given = {"train_dataset": datasets.Dataset.from_list(rows_for(task, steps))}
    if task == "dpo":
        config = trl.DPOConfig(per_device_train_batch_size=PAIRS, **settings)
        trl.DPOTrainer(model, args=config, callbacks=[Laps()], **given).train()
        return 0
    config = trl.GRPOConfig(
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=PROMPTS * GROUP // MICRO_BATCH,
        num_generations=GROUP,
        max_completion_length=NEW_TOKENS,
        beta=BETA,
        **settings,
    )
    trl.GRPOTrainer(model, letters, args=config, callbacks=[Laps()], **given).train()
    return 0


SIDES = {"ours": ours, "TRL": theirs}


def measure(task: str, side: str, results: dict[str, Any]) -> Generator[None]:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        path = Path(folder, "result.json")
        own = [f"--side={side}", f"--result={path}", f"--task={task}"]
        yield from turns_of([sys.executable, *sys.argv, *own], log)
        if not path.exists():
            log.seek(0)
            raise SystemExit(log.read())
        results[side] = json.loads(path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", choices=["dpo", "grpo"], help="both, by default")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=WARM_UP + 5)
    for hidden in ("--side", "--result", "--task"):
        parser.add_argument(hidden, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        watch, result = Stopwatch(takes_turns=True), Path(options.result)
        before = SIDES[options.side](
            options.task, options.model, options.steps, watch, result.parent
        )
        seconds = statistics.fmean(watch.seconds[WARM_UP:]) + before
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        result.write_text(json.dumps([seconds, peak, before]))
        return
    for task in options.tasks or ["dpo", "grpo"]:
        results: dict[str, Any] = {}
        take_turns(measure(task, side, results) for side in SIDES)
        for side, (seconds, peak, before) in results.items():
            print(
                f"{task}, {side}: {seconds:.2f} s a step ({before:.2f} beforehand), {peak:.2f} GB"
            )
        speed, memory = (results["ours"][n] / results["TRL"][n] for n in (0, 1))
        print(f"{task}: {1 / speed:.2f} times as fast, in {memory:.2f} of the memory", flush=True)


if __name__ == "__main__":
    main()
