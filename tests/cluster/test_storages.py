"""No checkpoint names a device. Here storages are labelled as torch labels a GPU's."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from megatron.training.callbacks import Callback

from megatron_ext.checkpoints.callback_state import _placed_like
from megatron_ext.cli import main
from megatron_ext.compat import storages
from tests.harness.checking import judged
from tests.harness.runs import LLAMA, TINY, train

FP16 = "--fp16 --initial-loss-scale 1024"


@contextmanager
def on_gpu_3():
    """Every small storage is labelled. The large ones are weights, which DCP moves by itself."""

    def tag(storage):
        return "cuda:3" if storage.nbytes() < 64 else None

    entry = (5, tag, lambda *_: None)
    torch.serialization.register_package(*entry)
    try:
        yield
    finally:
        torch.serialization._package_registry.remove(entry)


class Counter(Callback):
    def __init__(self):
        self.steps = torch.zeros(2)

    def on_train_step_end(self, context):
        self.steps += 1

    def state_dict(self):
        return {"steps": [self.steps]}

    def load_state_dict(self, state):
        (self.steps,) = state["steps"]


def files_that_name_it(folder):
    return [path for path in folder.rglob("*") if path.is_file() and b"cuda:3" in path.read_bytes()]


@pytest.mark.parametrize(
    "flags", ["", FP16, f"{FP16} --use-distributed-optimizer", "--ckpt-format torch"]
)
def test_no_file_names_the_gpu(flags, corpus, tmp_path):
    with on_gpu_3():
        train(
            f"--data-path {corpus} --train-iters 1 --save {tmp_path}", flags, callbacks=[Counter()]
        )
    assert list(tmp_path.glob("iter_0000001/callbacks/Counter/*.distcp"))
    assert files_that_name_it(tmp_path) == []


@pytest.mark.slow
def test_a_checkpoint_that_names_one_opens_without_it(corpus, tmp_path, monkeypatch, capsys):
    """As Megatron's own do, and those of earlier releases."""
    flags, run = f"{LLAMA} {FP16} --data-path {corpus} --train-iters 3", tmp_path / "run"
    with monkeypatch.context() as patch, on_gpu_3():
        patch.setattr(storages, "_is_on", mock.Mock(get=lambda: False))
        whole = train(flags, f"--save {run} --save-interval 2", callbacks=[Counter()])
    assert files_that_name_it(run)

    resume = f"{flags} --load {run} --ckpt-step 2"
    assert judged(resume, TINY).errors == []
    assert train(resume, callbacks=[counter := Counter()]).losses == whole.losses[2:]
    assert counter.steps.tolist() == [3, 3]
    main(["export-hf", str(run), f"{tmp_path}/out", "--verify", "--tolerance", "1"])
    main(f"generate --load {run} --prompt 1 --max-new-tokens 2".split())


def test_later_pickles_keep_their_devices(tmp_path):
    with storages.on_the_host():
        pass
    with on_gpu_3():
        torch.save(torch.ones(1), tmp_path / "tensor")
    assert files_that_name_it(tmp_path)


def test_a_callbacks_tensors_go_where_it_has_them():
    loaded = {"sums": [torch.ones(1), torch.ones(1)], "new": torch.ones(1), "name": "a"}
    placed = _placed_like(loaded, {"sums": [torch.ones(1, device="meta")], "name": ""})
    assert [each.is_meta for each in (*placed["sums"], placed["new"])] == [True, False, False]
