"""Version 1 of what the alignment tasks store still resumes as it did.

`python -m tests.golden.test_alignment` wrote the archive. It must not be written again.
"""

import json
import shutil
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import pytest

from megatron_ext.compat.imports import import_megatron

import_megatron()

from tests.features.alignment.tiny import ONLINE, PLUGINS, align, write_rows  # noqa: E402
from tests.harness.runs import train  # noqa: E402

ARCHIVE = Path(__file__).with_name("alignment-1.tar.xz")
RUNS = {
    "reward": "--data-path pairs.jsonl",
    "dpo": "--data-path pairs.jsonl",
    "ppo": f"--data-path pairs.jsonl {ONLINE['ppo']} --rollout-sampler {PLUGINS}:by_seed",
}


def run(task, *flags):
    return align(f"--task {task} {RUNS[task]} --train-iters 4 --save-interval 1", *flags).losses


@pytest.mark.slow
@pytest.mark.parametrize("task", RUNS)
def test_a_checkpoint_of_version_1_goes_on(task, tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "losses.json").read_text())[task]
    with chdir(tmp_path):
        assert run(task, f"--load {task} --ckpt-step 1") == pytest.approx(expected[1:], abs=1e-5)


def make():
    rows = [{"prompt": f"{n} 9", "chosen": f"{n + 1} 3 4", "rejected": "7"} for n in range(1, 5)]
    write_rows(Path("pairs.jsonl"), rows)
    small = "--num-layers 1 --hidden-size 8 --ffn-hidden-size 8 --vocab-size 256 --train-iters 1"
    train(small, "--mock-data --eval-iters 0 --save base")
    losses = {task: run(task, f"--pretrained-checkpoint base --save {task}") for task in RUNS}
    Path("losses.json").write_text(json.dumps(losses))
    shutil.rmtree("base")
    for task in RUNS:
        for step in Path(task).glob("iter_000000[234]"):
            shutil.rmtree(step)
        Path(task, "latest_checkpointed_iteration.txt").write_text("1")
        shutil.copy(f"{task}/iter_0000001/train_state.pt", f"{task}/latest_train_state.pt")
    with tarfile.open(ARCHIVE, "x:xz") as archive:
        archive.add(".")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        make()
