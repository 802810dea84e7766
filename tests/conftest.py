import gc
import os
import sys

import psutil
import pytest
from hypothesis import settings

from megatron_ext.compat import devices
from megatron_ext.compat.imports import import_megatron
from tests.harness.corpora import write_corpus
from tests.harness.ranks import Ranks
from tests.harness.speed import become_a_te_node, never_preempt, share_one_gloo_device

settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
never_preempt()
share_one_gloo_device()
import_megatron()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"ranks", "te_ranks"} & set(item.fixturenames):
            item.add_marker("slow")
    # They take minutes in one process. At the end, the other would have nothing to do meanwhile.
    items.sort(key=lambda item: item.path.name != "test_browser.py")


def pytest_collection_finish():
    gc.freeze()  # What has been imported need not be searched after each test.


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    os.environ["MEGATRON_EXT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def collected():
    """A run leaves some twenty process groups in cycles, each with a busy thread."""
    threads = psutil.Process().num_threads()
    yield
    if psutil.Process().num_threads() > threads:  # A collection takes a tenth of a second.
        gc.collect()


@pytest.fixture(scope="session")
def ranks():
    with Ranks(share_one_gloo_device, forked=devices.gpu_count() == 0) as pool:
        yield pool


@pytest.fixture(scope="session")
def te_ranks():
    """Workers that are GPU nodes with Transformer Engine, as far as any Python can tell."""
    with Ranks(become_a_te_node, forked=devices.gpu_count() == 0) as pool:
        yield pool


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus") / "corpus")


@pytest.fixture
def argv(monkeypatch):
    """Sets `sys.argv`, and undoes what validation does to the environment."""
    from megatron_ext.drop_in import let_go
    from megatron_ext.launch.environment import restoring_environment

    with restoring_environment():
        yield lambda flags: monkeypatch.setattr(sys, "argv", ["pretrain_gpt.py", *flags.split()])
        let_go()


@pytest.fixture
def eager():
    import torch

    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture
def refusal(capsys):
    """Runs a sub-command that must end in a user's error, and returns what it printed."""
    from megatron_ext.cli import main

    def run(words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(words.split() if isinstance(words, str) else [str(word) for word in words])
        assert stop.value.code == 2
        return capsys.readouterr().err

    return run
