"""A release opens what earlier ones wrote, and refuses only what later ones did."""

import pytest

from megatron_ext.arguments.yaml import files as yaml_files
from megatron_ext.errors import UsageError
from megatron_ext.files import metrics
from megatron_ext.files.metrics_reader import read_metrics


def test_metrics(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_ext.files.metrics_reader.VERSION", 2)
    path, step = tmp_path / metrics.NAME, {"event": "train", "step": 1}
    metrics.append(path, {"event": "start", "step": 0, "version": 1})
    metrics.append(path, step)
    assert read_metrics(tmp_path) == [step]
    metrics.append(path, {"event": "start", "step": 1, "version": 3})
    with pytest.raises(UsageError, match="newer"):
        read_metrics(tmp_path)


def test_configs(tmp_path, monkeypatch):
    monkeypatch.setattr(yaml_files, "CONFIG_VERSION", 2)
    path = tmp_path / "run.yaml"
    path.write_text("config_version: 1\nlr: 1")
    [[entry]] = yaml_files.read_layers(str(path))
    assert entry.path == ("lr",)
    for version, message in [("10", "newer"), ("one", "whole number")]:
        path.write_text(f"config_version: {version}")
        with pytest.raises(UsageError, match=message):
            yaml_files.read_layers(str(path))
