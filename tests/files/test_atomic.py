"""A published folder is whole or absent."""

import os

import pytest
from safetensors import SafetensorError

from megatron_ext.errors import UsageError
from megatron_ext.files.new_folder import building


def test_all_is_on_the_disk_before_the_folder_appears(tmp_path, monkeypatch):
    target, was_published = tmp_path / "out", {}

    def fsync(descriptor):
        was_published[os.fstat(descriptor).st_ino] = target.exists()

    monkeypatch.setattr(os, "fsync", fsync)
    with building(target) as draft:
        (draft / "inner").mkdir()
        (draft / "inner/weights").write_text("1")
        (draft / ".metadata").write_text("2")
    before = {path.stat().st_ino: False for path in [target, *target.rglob("*")]}
    assert was_published == before | {tmp_path.stat().st_ino: True}


@pytest.mark.parametrize(
    ("raised", "reported"),
    [(OSError, UsageError), (SafetensorError, UsageError), (KeyError, KeyError)],
)
def test_a_failure_leaves_nothing(raised, reported, tmp_path):
    with pytest.raises(reported), building(tmp_path / "out") as draft:
        (draft / "weights").write_text("1")
        raise raised("no space")
    assert not list(tmp_path.iterdir())
