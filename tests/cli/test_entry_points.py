"""The product in fresh processes, started the ways that users start it."""

import re
import sys

import pytest

from tests.harness.processes import ROOT, TORCHRUN, free_port, losses_in, run_together
from tests.harness.runs import TINY, train

pytestmark = pytest.mark.slow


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
