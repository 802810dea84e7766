import pytest

from tests.features.small_chat import WORDS


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("\n".join(" ".join([*WORDS[line % 11 :], str(line)]) for line in range(60)))
    return path
