import functools

import pytest

from megatron_ext.cli import main
from tests.convert.tiny_models import save_model, save_tokenizer
from tests.features.small_chat import save_chat_model, write_tasks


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


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """Its folder for transformers, and its checkpoint."""
    root = tmp_path_factory.mktemp("chat")
    save_chat_model(root / "source")
    main(["import-hf", f"{root}/source", f"{root}/base"])
    return root / "source", root / "base"


@pytest.fixture(scope="session")
def task_folder(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))
