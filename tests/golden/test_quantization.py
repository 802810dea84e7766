"""Version 1 of quantize's statistics, of a quantized import and of clamps still means the same.

`python -m tests.golden.test_quantization` wrote the archive. It must not be written again.
"""

import json
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import pytest

from megatron_ext.compat.imports import import_megatron

import_megatron()

from tests.convert.tiny_models import tensors_in  # noqa: E402
from tests.features.quantization.tools import import_of, quantize, reported  # noqa: E402
from tests.harness.corpora import write_corpus  # noqa: E402
from tests.harness.runs import LLAMA, train  # noqa: E402

ARCHIVE = Path(__file__).with_name("quantization-1.tar.xz")
SCHEME = "--scheme fp8 --no-smoothing"


def losses():
    return [
        reported(f"evaluate --load {folder} --data-path corpus")["loss"]
        for folder in ("clamped", "fp8-imported")
    ]


@pytest.mark.slow
def test_what_version_1_stored_gives_the_same_results(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    with chdir(tmp_path):
        assert losses() == pytest.approx(json.loads(Path("losses.json").read_text()), abs=2e-4)
        quantize("clamped", "again", SCHEME, "--calibration-statistics fp8")
    assert tensors_in(tmp_path / "again") == tensors_in(tmp_path / "fp8")


def make():
    write_corpus("corpus", documents=8)
    small = "--num-layers 1 --hidden-size 8 --ffn-hidden-size 8 --train-iters 1 --eval-iters 0"
    clamps = "--clamp-fc1-input 1 --clamp-out-weight 0.1 --init-method-std 0.7"
    train(LLAMA, small, clamps, "--mock-data --no-save-optim --save clamped")
    quantize("clamped", "fp8", SCHEME, "--calibration-data corpus")
    import_of("fp8")
    Path("losses.json").write_text(json.dumps(losses()))
    with tarfile.open(ARCHIVE, "x:xz") as archive:
        archive.add(".")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        make()
