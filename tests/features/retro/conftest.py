import numpy as np
import pytest

from tests.features.retro.projects import EOD, build, save_embedder
from tests.harness.corpora import write_documents


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="session")
def ragged(tmp_path_factory):
    """Documents of any length, so that samples and chunks are not aligned."""
    random = np.random.default_rng(1)
    documents = ([*random.integers(EOD, size=random.integers(1, 30)), EOD] for _ in range(300))
    return write_documents(tmp_path_factory.mktemp("ragged") / "ragged", documents)


@pytest.fixture(scope="session")
def project(tmp_path_factory, ragged, embedder):
    return build(tmp_path_factory.mktemp("project"), ragged, embedder, "--retro-block-size 150")
