import pytest

from tests.harness.workloads import prepare
from tests.retro.conftest import embedder, project, ragged  # noqa: F401


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    prepare(folder := tmp_path_factory.mktemp("inputs"))
    return folder
