"""Mistakes about checkpoints are caught before a model is built."""

import re

import pytest

from tests.harness.runs import LLAMA, TINY, train


@pytest.fixture(scope="module")
def saved(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    train(f"{LLAMA} --data-path {corpus} --train-iters 2 --save {folder}")
    return folder


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--load {saved} --hidden-size 64", "hidden_size (--hidden-size) is 32 there and 64 here"),
        ("--load {saved} --finetune --normalization LayerNorm", "holds another model"),
        ("--load {saved} --finetune --mtp-num-layers 1", "is 0 there and 1 here"),
        ("--load {saved} --train-iters 4", "was 16 and is 32. Pass --override-opt-param-scheduler"),
        ("--load {saved} --use-distributed-optimizer", "saved without --use-distributed-optimizer"),
        ("--load {saved} --ckpt-step 77", "iter_0000077 does not exist"),
        ("--load {saved}/iter_0000002 --ckpt-step 1", "names its step already"),
        ("--load nope --finetune", "--load nope: no checkpoint there"),
        ("--pretrained-checkpoint nope", "--pretrained-checkpoint nope: no checkpoint there"),
        ("--save {saved}/latest_train_state.pt/x", "cannot write in"),
    ],
)
def test_a_mistake_is_named(flags, message, saved, corpus, refusal):
    base = f"train {TINY} {LLAMA} --data-path {corpus} --train-iters 2"
    assert message in refusal(f"{base} {flags.format(saved=saved)}")


def test_a_longer_run_continues_when_told_to(saved, corpus):
    flags = f"{LLAMA} --data-path {corpus} --load {saved} --override-opt-param-scheduler"
    assert len(train(flags).losses) == 3


def test_a_first_start_may_find_nothing_to_load(corpus, tmp_path):
    assert len(train(f"--data-path {corpus} --load {tmp_path} --train-iters 1").losses) == 1


def test_evaluation_alone_needs_no_schedule(saved, corpus):
    base = re.sub(r"--(train-iters|lr|lr-decay-style) \S+", "", TINY)
    assert "--lr" not in base and "--train-iters" not in base
    record = train(f"{LLAMA} --data-path {corpus} --load {saved} --skip-train", base=base)
    assert record.losses == [] and len(record.validation_losses) == 1
