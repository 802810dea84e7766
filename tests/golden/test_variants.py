"""Version 1 of the weights' names in our own kinds of layers still gives the same losses.

`python -m tests.golden.test_variants` wrote the archive. It must not be written again.
"""

import json
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import pytest

from megatron_ext.compat.imports import import_megatron

import_megatron()

from tests.features.quantization.tools import reported  # noqa: E402
from tests.harness.corpora import write_corpus  # noqa: E402
from tests.harness.runs import LLAMA, train  # noqa: E402

ARCHIVE = Path(__file__).with_name("variants-1.tar.xz")
MODELS = {
    "norms": "--num-layers 1 --norm-placement around --qk-layernorm --qk-norm-across-heads",
    "recurrent": """
        --hybrid-layer-pattern MG --mamba-num-heads 2 --mamba-head-dim 4 --mamba-num-groups 1
        --mamba-state-dim 2 --linear-num-key-heads 1 --linear-num-value-heads 2
        --linear-key-head-dim 4 --linear-value-head-dim 4
    """,
}


def losses():
    return [reported(f"evaluate --load {name} --data-path corpus")["loss"] for name in MODELS]


@pytest.mark.slow
def test_what_version_1_stored_gives_the_same_losses(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    with chdir(tmp_path):
        assert losses() == pytest.approx(json.loads(Path("losses.json").read_text()), abs=1e-5)


def make():
    write_corpus("corpus", documents=8)
    small = "--hidden-size 8 --ffn-hidden-size 8 --train-iters 1 --eval-iters 0 --lr 0.3"
    for name, flags in MODELS.items():
        train(LLAMA, small, flags, f"--mock-data --no-save-optim --no-save-rng --save {name}")
    Path("losses.json").write_text(json.dumps(losses()))
    with tarfile.open(ARCHIVE, "x:xz") as archive:
        archive.add(".")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        make()
