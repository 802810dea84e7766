"""Data and vocabularies in real runs."""

import math
import os

import pytest

from megatron_ext.errors import UsageError
from megatron_ext.launch import shared_storage as sharing
from megatron_ext.preflight.check import check
from tests.data.samples import preprocess, write_tiktoken
from tests.harness.corpora import write_corpus
from tests.harness.runs import TINY, train

SHORT = "--train-iters 2 --num-layers 1"


def rows(record):
    return len(record.weights["0.embedding.word_embeddings.weight"])


def test_llama3_from_text_to_training_with_extra_rows(ranks, source, tmp_path):
    tokenizer = (
        f"--tokenizer-type Llama3Tokenizer --tokenizer-model {write_tiktoken(tmp_path / 't')}"
    )
    data = f"--data-path {preprocess(source, tmp_path / 'a', tokenizer, '--append-eod')}.bin"
    extra = "--extra-vocab-size 100 --make-vocab-size-divisible-by 1 --eod-mask-loss"
    [record] = ranks.run(1, train, SHORT, tokenizer, data, extra)
    assert rows(record) == 262 + 256 + 100 and all(map(math.isfinite, record.losses))


def test_very_uneven_and_zero_weights(ranks, corpus, tmp_path):
    small = write_corpus(tmp_path / "small", 20, seed=1)
    blend = f"--data-path 0.999 {corpus} 0.001 {small} 0 absent"
    [record] = ranks.run(1, train, SHORT, blend)
    assert len(record.losses) == 2 and all(map(math.isfinite, record.validation_losses))


def test_the_checkpoints_rows_win(ranks, corpus, tmp_path):
    flags = f"{SHORT} --data-path {corpus} --make-vocab-size-divisible-by 1"
    saving = f"--extra-vocab-size 44 --save {tmp_path} --save-interval 2"
    [saved] = ranks.run(1, train, flags, saving)
    loading = f"--load {tmp_path} --finetune --train-iters 1"
    [alone] = ranks.run(1, train, flags, loading)
    halves = ranks.run(2, train, flags, loading, "--tensor-model-parallel-size 2")
    assert rows(saved) == rows(alone) == sum(map(rows, halves)) == 300
    assert halves[0].losses == pytest.approx(alone.losses, abs=1e-5)
    larger = check(f"{TINY} {flags} {loading} --device cpu --vocab-size 400".split())
    assert "embedding has 300 rows, and the tokenizer has 400" in "\n".join(larger.errors)


def train_on_own_disk(folder, flags):
    """A relative path in another folder for each rank is what a node's local disk looks like."""
    disk = folder / os.environ["RANK"]
    disk.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharing, "PATIENCE_SECONDS", 0)
        patch.chdir(disk)
        try:
            train(flags, "--data-cache-path cache")
        except (UsageError, SystemExit) as error:
            return str(error.__cause__ or error)
    return "trained"


def test_nodes_that_cannot_see_the_cache(ranks, corpus, tmp_path):
    messages = ranks.run(2, train_on_own_disk, tmp_path, f"--data-path {corpus}")
    assert all("--data-cache-path at storage that all nodes share" in each for each in messages)
