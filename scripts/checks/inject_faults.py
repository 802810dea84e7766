"""Kill, stop and starve small runs, and check that each ends as an unbroken one does."""

import argparse
import multiprocessing
import os
import random
import resource
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

STEPS = 24
FLAGS = f"""
    --config tiny --hidden-dropout 0.1 --attention-dropout 0.1 --train-iters {STEPS} --num-workers 0
    --global-batch-size 8 --save-interval 3 --eval-interval 6 --eval-iters 1 --patience 100
    --keep-last-checkpoints 1 --auto-resume --device cpu --log-interval 1
"""
ZERO_3 = "--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads_params"
LAYOUTS = {
    "one rank": (1, ""),
    "data 2": (2, "--use-distributed-optimizer"),
    "tensor 2": (2, "--tensor-model-parallel-size 2"),
    "pipeline 2": (2, "--pipeline-model-parallel-size 2"),
    "data 2, async": (2, "--use-distributed-optimizer --async-save"),
    "ZeRO-3": (2, ZERO_3),
    "ZeRO-3, async": (2, f"{ZERO_3} --async-save"),
    "torch's FSDP": (2, "--use-torch-fsdp2 --untie-embeddings-and-output-weights"),
}
PATIENCE_SECONDS = 120

# Forked from a process that has imported Megatron, a rank starts in a fraction of a second.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["megatron_ext.preflight.rehearsal_rank", "torch._dynamo", "megatron.core.tokenizers.text"]
)


def _rank(rank: int, flags: list[str], log: Path, most_bytes: int | None) -> None:
    from megatron_ext import pretrain

    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    if most_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    pretrain(flags)


class Job:
    """One start of a run. `most_bytes` limits the size of its files, as a full disk does."""

    def __init__(
        self, folder: Path, layout: str, flags: str = "", most_bytes: int | None = None
    ) -> None:
        size, own = LAYOUTS[layout]
        scratch = Path(tempfile.mkdtemp(dir=folder.parent))
        self.folder, self.log = folder, scratch / "log"
        words = [*f"{FLAGS} {own} {flags} --world-size {size}".split(), f"--save={folder}"]
        words.append(f"--dist-url=file://{scratch}/store")
        self.ranks: list[Any] = [
            _CONTEXT.Process(target=_rank, args=(rank, words, self.log, most_bytes), daemon=True)
            for rank in range(size)
        ]
        for process in self.ranks:
            process.start()

    @property
    def output(self) -> str:
        return self.log.read_text() if self.log.exists() else ""

    @property
    def is_saving(self) -> bool:
        return (self.folder / ".saving").exists()

    def wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition() and self.ranks[0].is_alive() and time.monotonic() < deadline:
            time.sleep(0.002)

    def reach(self, step: int) -> None:
        self.wait_until(lambda: f"{step:8d}/" in self.output)

    def signal(self, rank: int, number: int) -> None:
        if self.ranks[rank].is_alive():
            os.kill(self.ranks[rank].pid, number)

    def end(self, seconds: float = PATIENCE_SECONDS) -> list[int]:
        """The exit codes. A rank that is still there after `seconds` is killed."""
        deadline = time.monotonic() + seconds
        for process in self.ranks:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
            process.join()
        return [process.exitcode for process in self.ranks]


def finish(folder: Path, layout: str) -> dict[str, bytes]:
    """Run to the end, and return the bits of each weight."""
    from megatron_ext.convert.exporting import open_step

    job = Job(folder, layout)
    if any(job.end()):
        raise RuntimeError(job.output)
    _, _, weights = open_step(folder, STEPS)
    return {name: weights[name].numpy().tobytes() for name in weights.shapes}


def kill_at_random(folder: Path, layout: str, seed: int) -> bool:
    """Returns whether the kill fell inside a save."""
    chance = random.Random(seed)
    job = Job(folder, layout)
    if seed % 3:
        job.reach(chance.randrange(1, STEPS - 3))
        job.wait_until(lambda: job.is_saving)
        time.sleep(chance.uniform(0, 0.3))
    else:
        job.reach(chance.randrange(1, STEPS - 3))
        time.sleep(chance.uniform(0, 0.05))
    job.signal(chance.randrange(len(job.ranks)), signal.SIGKILL)
    job.end(1)
    return job.is_saving


def memory_by_step(folder: Path, steps: int) -> dict[int, float]:
    """A run's resident megabytes, with a validation and a save in every 50 steps."""
    flags = f"--train-iters {steps} --save-interval 50 --eval-interval 50 --log-interval 10"
    job = Job(folder, "one rank", flags)
    sizes = {}
    for step in range(steps // 10, steps, steps // 10):
        job.reach(step + 20)
        pages = int(Path(f"/proc/{job.ranks[0].pid}/statm").read_text().split()[1])
        sizes[step] = pages * resource.getpagesize() / 1e6
    job.end()
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--memory-steps", type=int, default=2000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, layouts = Path(name), list(LAYOUTS)[: options.kills]
        unbroken = {layout: finish(scratch / layout, layout) for layout in layouts}
        inside, equal = 0, 0
        for seed in range(options.kills):
            folder, layout = scratch / str(seed), layouts[seed % len(layouts)]
            is_inside = kill_at_random(folder, layout, seed)
            is_equal = finish(folder, layout) == unbroken[layout]
            inside += is_inside
            equal += is_equal
            print(f"seed {seed}, {layout}: in a save {is_inside}, same bits {is_equal}", flush=True)
        print(f"{equal} of {options.kills} reruns are exact; {inside} kills fell inside a save")
        if options.memory_steps:
            for step, size in memory_by_step(scratch / "memory", options.memory_steps).items():
                print(f"step {step}: {size:.1f} MB")
    raise SystemExit(equal != options.kills)


if __name__ == "__main__":
    main()
