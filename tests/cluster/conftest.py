import pytest

from tests.features.retro.conftest import embedder, project, ragged  # noqa: F401
from tests.harness.workloads import prepare


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    prepare(folder := tmp_path_factory.mktemp("inputs"))
    return folder
