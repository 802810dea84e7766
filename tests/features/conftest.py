import functools

import pytest

from megatron_ext.cli import main
from tests.convert.tiny_models import save_model, save_tokenizer


@pytest.fixture(scope="session")
def imported(tmp_path_factory):
    """For a tiny model's name, its folder for transformers and its checkpoint."""

    @functools.cache
    def folders(case):
        root = tmp_path_factory.mktemp(case)
        save_tokenizer(source := save_model(case, root / "source"))
        main(["import-hf", str(source), f"{root}/base"])
        return source, root / "base"

    return folders
