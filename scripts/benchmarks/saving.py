"""How long training stands still for a checkpoint, with --async-save and without."""

import argparse
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from sides import now

from megatron_ext import pretrain
from megatron_ext.compat.imports import import_megatron

# 84M weights, with Adam's two moments, in fp32.
FLAGS = """
    --num-layers 4 --hidden-size 1024 --num-attention-heads 8 --vocab-size 32768 --seq-length 128
    --max-position-embeddings 128 --micro-batch-size 1 --lr 1e-4 --mock-data --eval-iters 0
    --tokenizer-type NullTokenizer --no-compile --keep-last-checkpoints 1
"""


def measure(folder: Path, flags: str, interval: int, saves: int) -> dict[str, list[float]]:
    """For each save: the time between steps, and the time of the steps, until the next save."""
    from megatron.training.callbacks import Callback

    seconds: dict[str, list[float]] = defaultdict(lambda: [0.0] * (saves + 1))

    class Clock(Callback):
        last = 0.0

        def note(self, kind: str, context: Any) -> None:
            moment = now()
            seconds[kind][context.train_state.iteration // interval] += moment - self.last
            self.last = moment

        def on_train_start(self, context: Any) -> None:
            # Up to the forward pass, since a background save is published as a step starts.
            context.model[0].register_forward_pre_hook(lambda *_: self.note("paused", context))

        def on_train_step_end(self, context: Any) -> None:
            self.note("stepping", context)

    length = f"--train-iters {interval * (saves + 1)} --save-interval {interval} --save {folder}"
    pretrain(f"{FLAGS} {flags} {length}".split(), callbacks=[Clock()])
    return {kind: values[1:] for kind, values in seconds.items()}  # Nothing is saved before that.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to measure; by default a temporary one")
    parser.add_argument("--interval", type=int, default=10, help="steps between saves")
    parser.add_argument("--saves", type=int, default=5)
    options = parser.parse_args()
    import_megatron()
    rows = []
    for flags in ("", "--async-save"):
        with tempfile.TemporaryDirectory(dir=options.folder) as name:
            seconds = measure(Path(name), flags, options.interval, options.saves)
            size = sum(path.stat().st_size for path in Path(name).rglob("*.distcp"))
        paused, stepping = (statistics.median(seconds[kind]) for kind in ("paused", "stepping"))
        rows.append((flags or "waiting", size, seconds["paused"][0], paused, stepping))
    print(
        "\n| save | GB | first pause, s | median pause, s | share | the steps until the next, s |"
    )
    print("| --- " * 6 + "|")
    for flags, size, first, paused, stepping in rows:
        share = paused / rows[0][3]
        print(
            f"| {flags} | {size / 1e9:.2f} | {first:.2f} | {paused:.2f} | {share:.2f} "
            f"| {stepping:.2f} |"
        )


if __name__ == "__main__":
    main()
