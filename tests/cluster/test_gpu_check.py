"""`scripts/gpu_check.sh`, rehearsed: a pretended GPU against the CPU."""

import sys
from argparse import Namespace

import pytest

from tests.gpu_check import checkpoints, kernels, parity, speed
from tests.gpu_check.__main__ import chosen_rows
from tests.harness.processes import ROOT, run_together

pytestmark = pytest.mark.slow


def gpu_check(tmp_path, *words):
    files = [f"--results={tmp_path}/results.md", f"--log={tmp_path}/log"]
    # Compiling takes minutes here, and has tests of its own.
    environment = {"PYTHON": sys.executable, "TORCHDYNAMO_DISABLE": "1"}
    command = [ROOT / "scripts/gpu_check.sh", *files, *words]
    return run_together(command, environment=environment, timeout=1400)[0]


def test_the_stages_for_one_gpu(tmp_path):
    result = gpu_check(tmp_path, "--cpu", "kernels", "checkpoints", "speed")
    assert result.returncode == 0, result.stdout
    results = (tmp_path / "results.md").read_text()
    assert results == result.stdout
    for stage in (kernels, checkpoints, speed):
        assert all(f"\n| {name} | " in results for name, _ in stage.rows(True))
    _, rate, mfu, peak, planned = results.split("| toy, torch ")[1].split("|")[:5]
    assert float(rate.replace(",", "")) > 0 and "%" in mfu and float(peak) > float(planned)


def test_a_row_of_parity_and_one_of_the_layouts(tmp_path):
    """The other rows are the models and workloads that the tests on Transformer Engine run."""
    result = gpu_check(tmp_path, "--cpu", "--only", "gpt2", "--part", "4/4")
    assert result.returncode == 0, result.stdout
    assert "parity: 0 of 1 failed" in result.stdout and "layouts: 0 of 1 failed" in result.stdout


def test_without_a_gpu_it_says_so(tmp_path):
    result = gpu_check(tmp_path)
    assert result.returncode == 2 and "--cpu rehearses" in result.stdout


def test_a_stage_that_ran_out_of_time_can_be_continued():
    options = Namespace(cpu=True, only="", start_at="mup", part=(1, 1))
    assert [name for name, _ in chosen_rows(parity, options)] == ["mup", "moe", "packed-mtp"]
