import pytest

from tests.data.conftest import bpe, clean, flags, sentencepiece_model, source  # noqa: F401


@pytest.fixture
def small_batches(monkeypatch):
    """Many batches from a small file, and progress saved after each."""
    monkeypatch.setattr("megatron_ext.preprocess.sources.BATCH_CHARACTERS", 2000)
    monkeypatch.setattr("megatron_ext.preprocess.job.SAVE_SECONDS", 0)
