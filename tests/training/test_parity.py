"""Our kernels against upstream's, and a run against the same run done another way."""

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from tests.harness.matrix import FEATURES
from tests.harness.runs import DROPOUT, GPT2, LLAMA, largest_difference, train, train_compiled

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("model", FEATURES.values(), ids=FEATURES)
def test_torch_matches_local_from_one_checkpoint(model, corpus, tmp_path):
    model += f" --data-path {corpus}"
    train(model, f"--transformer-impl local --train-iters 1 --save {tmp_path}")
    start = f"--load {tmp_path} --finetune --train-iters 10"
    ours = train(model, start, "--transformer-impl torch")
    assert len(ours.losses) == 10
    assert largest_difference(ours, train(model, start, "--transformer-impl local")) < 1e-4


@pytest.mark.parametrize("model", [GPT2, LLAMA], ids=["gpt2", "llama"])
def test_compiled_kernels_match_local(model, corpus):
    reference = train(model, f"--data-path {corpus} --transformer-impl local")
    torch.compiler.reset()
    graphs = counters["stats"]["unique_graphs"]
    compiled = train_compiled(model, f"--data-path {corpus}")
    assert counters["stats"]["unique_graphs"] > graphs
    assert largest_difference(compiled, reference) < 1e-4


@pytest.mark.parametrize("model", [GPT2, FEATURES["moe"]], ids=["gpt2", "moe"])
@pytest.mark.parametrize(("first", "second"), [("torch", "local"), ("local", "torch")])
def test_a_run_resumes_on_the_other_kernels(model, first, second, corpus, tmp_path):
    model += f" --data-path {corpus} --train-iters 6"
    unbroken = train(model, f"--transformer-impl {first} --save {tmp_path} --save-interval 3")
    resumed = train(model, f"--transformer-impl {second} --load {tmp_path} --ckpt-step 3")
    assert resumed.losses == pytest.approx(unbroken.losses[3:], abs=1e-4)


@pytest.mark.parametrize("extra", ["", "--bf16", "--use-distributed-optimizer"])
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(extra, corpus, tmp_path):
    flags = f"{LLAMA} {DROPOUT} {extra} --data-path {corpus} --train-iters 6"
    unbroken = train(flags, f"--save {tmp_path} --save-interval 3")
    resumed = train(flags, f"--load {tmp_path} --ckpt-step 3")
    assert resumed.losses == unbroken.losses[3:]
    for name, weight in unbroken.weights.items():
        np.testing.assert_array_equal(resumed.weights[name], weight, name)


def test_two_processes_match_one(ranks, corpus):
    flags = f"{LLAMA} --data-path {corpus}"
    assert largest_difference(ranks.run(2, train, flags)[-1], train(flags)) < 1e-4


@pytest.mark.parametrize("precision", ["--bf16", "--fp16 --loss-scale 1024"])
def test_half_precision_follows_local(precision, corpus):
    flags = f"{LLAMA} {precision} --data-path {corpus}"
    assert largest_difference(train(flags), train(flags, "--transformer-impl local")) < 0.05
