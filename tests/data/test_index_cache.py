"""A damaged index cache is built again, and the run is the one it would have been."""

import errno
from pathlib import Path
from unittest.mock import Mock

import pytest

from megatron_ext.errors import RunFailure
from tests.harness.corpora import write_corpus
from tests.harness.runs import TINY, attempt, train

SHORT = "--train-iters 2 --num-layers 1 --eval-iters 0 --num-workers 0 --split 100,0,0"


def cut(content):
    return content[:200]


def emptied(content):
    return b""


def garbled(content):
    return content[:20] + b"(" * 30 + content[50:]


def zeroed(content):
    """It has its size and its header, as after a loss of power."""
    return content[:128].ljust(len(content), b"\0")


def damage(folder, array, how):
    (path, *_) = sorted(folder.rglob(f"*-train-{array}.npy"))
    path.write_bytes(how(path.read_bytes()))
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.npy")}


@pytest.fixture
def blend(corpus, tmp_path):
    other = write_corpus(tmp_path / "other", seed=1)
    return f"{SHORT} --data-path 1 {corpus} 2 {other} --data-cache-path {tmp_path}/cache"


@pytest.mark.slow
def test_each_kind_of_damage_is_repaired(blend, tmp_path, capsys):
    whole, built = train(blend), contents(tmp_path)
    for array, how in [
        ("shuffle_index", cut),
        ("document_index", zeroed),
        ("sample_index", garbled),
        ("dataset_index", emptied),
        ("dataset_sample_index", zeroed),
    ]:
        path = damage(tmp_path, array, how)
        assert train(blend).losses == whole.losses and contents(tmp_path) == built
        assert f"{path} is damaged, and is built again" in capsys.readouterr().err


@pytest.mark.parametrize("how", [cut, emptied, garbled])
def test_a_cache_that_we_did_not_seal(how, tmp_path):
    flags = f"{SHORT} --data-path {write_corpus(tmp_path / 'corpus')}"
    whole = train(flags)
    for seal in tmp_path.rglob("*-seal-*"):
        seal.unlink()
    damage(tmp_path, "shuffle_index", how)
    assert train(flags).losses == whole.losses


@pytest.mark.slow
def test_a_run_that_only_loads_names_the_file(corpus, tmp_path):
    flags = f"{SHORT.replace('--split 100,0,0', '')} --train-data-path {corpus}"
    flags += f" --data-cache-path {tmp_path}"

    def start(*more):
        return train(flags, *more, base=TINY.replace("--split 90,10,0", ""))

    whole = start()
    path = damage(tmp_path, "sample_index", cut)
    for flag in ("--dataloader-fast-cache-load", "--dataloader-defer-npy-index-mmap"):
        assert f"{path} is damaged. Build it by starting once without" in attempt(start, flag)
    start()
    assert start("--dataloader-fast-cache-load").losses == whole.losses


def test_a_damaged_cache_that_is_read_only(corpus, tmp_path, monkeypatch):
    flags = f"{SHORT} --data-path {corpus} --data-cache-path {tmp_path}/"
    whole = train(flags + "cache")
    damage(tmp_path, "shuffle_index", cut)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", Mock(side_effect=OSError(errno.EROFS, "Read-only")))
        assert "Read-only. Choose another folder" in attempt(train, flags + "cache")
    assert train(flags + "another").losses == whole.losses


def test_the_seal_keeps_its_form(corpus, tmp_path):
    train(SHORT, f"--data-path {corpus} --data-cache-path {tmp_path}")
    (seal,) = tmp_path.glob("*-train-seal-v1.txt")
    assert seal.read_text() == (Path(__file__).parents[1] / "golden/index-seal-1.txt").read_text()


def test_a_cut_that_numpy_misses_is_not_left_to_other_ranks(tmp_path, monkeypatch):
    """It does not notice if the last few kilobytes of a file find no room."""
    from megatron_ext.data import index_cache

    two_ranks = Mock(get_rank=lambda: 0, get_world_size=lambda: 2)
    monkeypatch.setattr(index_cache, "dist", two_ranks)
    building = index_cache.verified(tmp_path / "a", "b", only_loads=False)
    with pytest.raises(RunFailure, match="b\\.npy: the disk refused"), building:
        (tmp_path / "a-b.npy").touch()
    assert not list(tmp_path.glob("*seal*"))


def test_one_rank_repairs_it_for_all(ranks, blend, tmp_path):
    whole = ranks.run(2, train, blend)[1]
    damage(tmp_path, "shuffle_index", cut)
    damage(tmp_path, "dataset_sample_index", zeroed)
    assert ranks.run(2, train, blend)[1].losses == whole.losses
