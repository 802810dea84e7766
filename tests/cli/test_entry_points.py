"""The product in fresh processes, started the ways that users start it."""

import re
import subprocess
import sys

import pytest

from tests.harness.processes import ROOT, TORCHRUN, free_port, losses_in, run_together
from tests.harness.runs import TINY, train

pytestmark = pytest.mark.slow


def test_importing_and_help_load_neither_torch_nor_megatron():
    code = """
import sys
from megatron_ext import parse_and_validate_args, parse_args, pretrain, remove_original_params
from megatron_ext.cli import main
try:
    main(["--help"])
finally:
    assert not {"torch", "megatron"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0 and "preprocess" in result.stdout


@pytest.fixture(scope="module")
def flags(corpus):
    return [*TINY.split(), "--data-path", corpus, "--log-interval", "1"]


@pytest.fixture(scope="module")
def expected(corpus):
    return pytest.approx(train(f"--data-path {corpus}").losses, abs=1e-4)


def test_torchrun_with_the_module(flags, expected):
    launch = [*TORCHRUN, "--nproc-per-node=2", f"--master-port={free_port()}"]
    (result,) = run_together([*launch, "-m", "megatron_ext", "train", *flags])
    assert losses_in(result.stdout) == expected
    before_the_first_step = result.stdout[: result.stdout.index(" iteration ")]
    assert len(before_the_first_step.splitlines()) <= 40
    assert not re.search("Apex|INFO|Warning", result.stdout)


def test_rank_world_size_and_dist_url_drive_the_rendezvous(flags, expected):
    place = ["--world-size=2", f"--dist-url=tcp://127.0.0.1:{free_port()}"]
    script = [sys.executable, ROOT / "pretrain_gpt.py", *flags, *place]
    results = run_together([*script, "--rank=0"], [*script, "--rank=1"])
    assert [result.returncode for result in results] == [0, 0]
    assert losses_in(results[1].stdout) == expected


def test_one_rank_reports_a_mistake(flags):
    launch = [*TORCHRUN, "--nproc-per-node=2", f"--master-port={free_port()}"]
    (result,) = run_together([*launch, ROOT / "pretrain_gpt.py", *flags, "--hidden-size=30"])
    assert result.stdout.count("is not a multiple of --num-attention-heads") == 1
    assert re.search(r"exitcode\s*: 2", result.stdout)
