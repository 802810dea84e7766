"""Nodes with disks of their own, played by ranks that resolve one relative path differently."""

import contextlib
import io
import os
from unittest import mock

import pytest

from tests.harness.runs import train


def train_in(folders, flags):
    from megatron_ext.launch import shared_storage as sharing

    with (
        contextlib.chdir(folders[int(os.environ["RANK"])]),
        mock.patch.object(sharing, "PATIENCE_SECONDS", 0),
        contextlib.redirect_stderr(io.StringIO()) as errors,
        pytest.raises(SystemExit) as stop,
    ):
        train("--mock-data --save-interval 5", flags)
    return stop.value.code, errors.getvalue()


@pytest.mark.parametrize(
    ("local", "shared"), [("--save", "--data-cache-path"), ("--data-cache-path", "--save")]
)
def test_a_folder_that_one_node_cannot_see_stops_all_ranks(ranks, tmp_path, local, shared):
    nodes = [tmp_path / "node0", tmp_path / "node1"]
    for node in nodes:
        (node / "scratch").mkdir(parents=True)
    flags = f"{local} scratch {shared} {tmp_path}/shared"
    (code_0, errors), (code_1, _) = ranks.run(2, train_in, nodes, flags)
    assert code_0 == code_1 == 2
    assert "on rank 1: this node does not see what rank 0 writes in scratch" in errors
    assert f"Point {local} at" in errors and f"Point {shared} at" not in errors
    assert not list(tmp_path.rglob(".megatron_ext_probe*"))
