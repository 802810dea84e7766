"""Muon, against Newton-Schulz in NumPy."""

import numpy as np
import pytest

from tests.harness.checking import judged
from tests.harness.runs import EXPERTS, LLAMA, largest_difference, train

MUON = f"{LLAMA} --optimizer muon --muon-fp32-matmul-prec high --lr 2e-2"


def orthogonalized(matrix):
    """Five steps of Keller Jordan's quintic, which acts on the singular values alone."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.slow
def test_two_updates(corpus):
    flags = f"""
        {MUON} --data-path {corpus} --muon-coefficient-type simple --muon-no-split-qkv
        --muon-momentum 0.8 --weight-decay 0.1 --clip-grad 0 --eval-iters 0
    """
    start = train(flags, "--train-iters 1 --lr 0")
    first, second = (train(flags, f"--train-iters {steps}") for steps in (1, 2))
    matrices = [name for name in start.weights if ".linear_" in name]
    for name in matrices:
        momentum = 0
        for before, after in ((start, first), (first, second)):
            momentum = 0.8 * momentum + 0.2 * after.gradients[name].astype(np.float64)
            update = orthogonalized(momentum) * max(momentum.shape) ** 0.5
            expected = before.weights[name] * (1 - 0.02 * 0.1) - 0.02 * update
            assert after.weights[name] == pytest.approx(expected, abs=2e-5), name
    assert len(matrices) == 16
    # The rest is Adam's, whose first step moves each weight by the rate.
    norm = "0.decoder.final_layernorm.weight"
    assert abs(first.weights[norm] - start.weights[norm]) == pytest.approx(0.02, abs=1e-4)


def in_a_layout(flags, folder):
    """An unbroken run, and one that stops after two steps and resumes."""
    with pytest.raises(SystemExit, match=r"^0$"):
        train(flags, f"--save {folder} --exit-interval 2")
    return train(flags), train(flags, f"--load {folder}")


@pytest.fixture(scope="module")
def flags(corpus, tmp_path_factory):
    """With a checkpoint to start from, since each layout draws other weights."""
    start = tmp_path_factory.mktemp("start")
    model = f"{MUON} {EXPERTS} --moe-aux-loss-coeff 0 --data-path {corpus} --padded-vocab-size 512"
    train(model, f"--train-iters 1 --save {start}")
    return f"{model} --pretrained-checkpoint {start} --train-iters 3"


@pytest.fixture(scope="module")
def alone(flags):
    return train(flags)


@pytest.mark.parametrize(
    "layout",
    [
        "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather",
        "--tensor-model-parallel-size 2 --sequence-parallel",
        "--pipeline-model-parallel-size 2",
        "--expert-model-parallel-size 2",
    ],
)
def test_layouts_match_one_process_and_resume_exactly(layout, flags, alone, ranks, tmp_path):
    unbroken, resumed = ranks.run(2, in_a_layout, f"{flags} {layout}", tmp_path)[1]
    assert largest_difference(unbroken, alone) < 1e-3
    assert (
        resumed.losses + resumed.validation_losses
        == unbroken.losses[2:] + unbroken.validation_losses
    )


@pytest.mark.parametrize(
    "layout", ["--overlap-grad-reduce --overlap-param-gather", "--expert-model-parallel-size 2"]
)
def test_sharded_state_gives_the_same_run_and_resumes_exactly(layout, flags, ranks, tmp_path):
    whole = f"{flags} --bf16 {layout.replace('--overlap-param-gather', '')}"
    sharded = f"{flags} --bf16 {layout} --use-distributed-optimizer"
    unbroken, resumed = ranks.run(2, in_a_layout, sharded, tmp_path)[1]
    assert largest_difference(unbroken, ranks.run(2, train, whole)[1]) < 1e-2  # bf16 rounds.
    assert resumed.validation_losses == unbroken.validation_losses != []


def test_on_transformer_engine_in_bf16(corpus, te_ranks, tmp_path):
    flags = f"{MUON} --data-path {corpus} --bf16 --use-distributed-optimizer --train-iters 4"
    unbroken, resumed = te_ranks.run(2, in_a_layout, flags, tmp_path)[1]
    assert resumed.losses == unbroken.losses[2:] and unbroken.losses[-1] < unbroken.losses[0]


def test_without_the_library_the_extra_is_named(monkeypatch):
    from megatron_ext.launch.machine import Machine

    monkeypatch.setattr(Machine, "has", lambda self, module: module != "emerging_optimizers")
    assert "'.[muon]'" in judged("--optimizer muon").errors[0]
