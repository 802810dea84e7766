"""A run of the page's with `exit.json`, and with the later keys of `run.json`, still opens."""

import tarfile
from pathlib import Path

from megatron_ext.ui.run_status import status_of
from megatron_ext.ui.runs import find_runs


def test_a_failed_run_keeps_its_reason(tmp_path):
    with tarfile.open(Path(__file__).with_name("page-run-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    run = find_runs(tmp_path)["diverged"]
    status = status_of(run)
    assert (run.ending(), run.record().steps) == ((0, 1), 20)
    assert status.state == "failed" and "diverged in step 2" in status.detail
    assert run.record().save == f"{tmp_path}/diverged/checkpoints"
