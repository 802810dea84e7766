"""W&B and MLflow, both offline."""

import json
import struct
import sys

import pytest

from tests.harness.runs import EXPERTS, LLAMA, train

SHORT = "--train-iters 4 --log-interval 1 --eval-interval 2"


def leveldb_records(content):
    """W&B's file is LevelDB's log after 7 bytes: blocks of 32 KiB, with records in pieces."""
    place, record = 7, b""
    while place < len(content):
        if (left := -place % 2**15) and left < 7:
            place += left
        _, size, kind = struct.unpack_from("<IHB", content, place)
        record += content[place + 7 : place + 7 + size]
        place += 7 + size
        if kind in (1, 4):  # A whole one, or a last piece.
            yield record
            record = b""


def wandb_history(folder):
    from wandb.proto import wandb_internal_pb2

    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    for data in leveldb_records(path.read_bytes()):
        record = wandb_internal_pb2.Record.FromString(data)
        if record.HasField("history"):
            items = record.history.item
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_wandb_gets_every_metric_without_tensorboard(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("exit", "excepthook"):  # W&B replaces these for good.
        monkeypatch.setattr(sys, name, getattr(sys, name))
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    record = train(LLAMA, EXPERTS, SHORT, f"--data-path {corpus} --wandb-project p")
    rows = {row["_step"]: row for row in wandb_history(tmp_path)}
    assert [rows[step]["lm loss"] for step in (1, 2, 3, 4)] == pytest.approx(record.losses)
    assert rows[2]["lm loss validation"] == pytest.approx(record.validation_losses[0])
    wanted = {"grad-norm", "learning-rate", "seq_load_balancing_loss", "train/tokens_per_second"}
    assert wanted <= rows[3].keys()


def with_mlflow(flags):
    import os
    from unittest import mock

    with mock.patch.dict(
        os.environ, MLFLOW_ALLOW_FILE_STORE="true", MLFLOW_DISABLE_TELEMETRY="true"
    ):
        try:
            return train(flags).losses
        except SystemExit as stop:
            assert not stop.code


def test_mlflow_keeps_one_record_through_a_restart(corpus, tmp_path, ranks, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    store = f"file://{tmp_path}/mlruns"
    flags = f"""
        {SHORT} --data-path {corpus} --save {tmp_path}/run --auto-resume --mlflow-experiment e
        --mlflow-run-name mine --mlflow-tracking-uri {store} --tensorboard-dir {tmp_path}/board
    """
    ranks.run(2, with_mlflow, f"{flags} --exit-interval 2")
    last_losses = ranks.run(2, with_mlflow, flags)[1]

    client = mlflow.MlflowClient(store)
    (run,) = client.search_runs([client.get_experiment_by_name("e").experiment_id])
    assert (run.info.run_name, run.info.status) == ("mine", "FINISHED")
    assert run.data.params["hidden-size"] == "32"
    losses = {
        each.step: each.value for each in client.get_metric_history(run.info.run_id, "lm loss")
    }
    assert sorted(losses) == [1, 2, 3, 4] and [losses[3], losses[4]] == pytest.approx(last_losses)
    assert {"validation/loss", "train/tokens_per_second", "grad-norm"} <= run.data.metrics.keys()
    assert any((tmp_path / "board").glob("events.*"))
