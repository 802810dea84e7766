"""Transformer Engine's layers against one process of our kernels, from a checkpoint of ours."""

import pytest

from tests.harness.matrix import TE_CASES, TOLERANCE, Matrix
from tests.harness.runs import LATENT, LLAMA, largest_difference, train

# Megatron's kernel for latent attention's RoPE is interpreted here, so one small test has it.
UNFUSED_ROPE = "--no-rope-fusion"
# On a GPU node each run would fork its loaders. The tests of features and of torchrun do.
NO_LOADERS = "--num-workers 0"


@pytest.fixture(scope="module")
def matrix(ranks, corpus, tmp_path_factory):
    return Matrix(ranks, corpus, tmp_path_factory.mktemp("starts"))


@pytest.mark.parametrize("case", TE_CASES, ids=str)
def test_a_layout_on_te_matches_one_process_of_ours(case, matrix, te_ranks):
    flags = UNFUSED_ROPE if case.model.startswith(("deepseek", "latent")) else ""
    assert matrix.difference(case, f"{flags} {NO_LOADERS}", ranks=te_ranks) < TOLERANCE


def what_runs(flags):
    from megatron.training import get_args
    from megatron.training.callbacks import Callback

    seen = {}

    class Witness(Callback):
        def on_train_start(self, context):
            (optimizer,) = context.optimizer.chained_optimizers
            parts = [*context.model[0].modules(), optimizer.optimizer]
            seen["classes"] = {type(part).__name__ for part in parts}
            seen.update(vars(get_args()))

    train(flags, "--train-iters 1", callbacks=[Witness()])
    return {name: seen[name] for name in ("classes", "device", "distributed_backend")}


def test_the_defaults_there_are_a_clusters(te_ranks, corpus):
    (seen,) = te_ranks.run(1, what_runs, f"{LLAMA} --data-path {corpus}")
    assert (seen["device"], seen["distributed_backend"]) == ("cuda", "nccl")
    assert {"TELayerNormColumnParallelLinear", "TEDotProductAttention"} <= seen["classes"]
    assert "FusedAdam" in seen["classes"]


@pytest.mark.parametrize(
    "flags",
    [
        f"{LATENT} --num-layers 1 --seq-length 8 --global-batch-size 2 --train-iters 2",
        f"{LATENT} --rope-type rope",
        f"{LLAMA} --use-te-activation-func --no-bias-swiglu-fusion --rotary-interleaved",
        f"{LLAMA} --optimizer sgd",
        "--num-experts 2 --moe-layer-freq 2",
        "--num-experts 2 --no-moe-grouped-gemm",
    ],
    ids=[
        "fused-latent-rope",
        "latent-without-yarn",
        "activation",
        "sgd",
        "gelu-experts",
        "ungrouped",
    ],
)
def test_more_of_tes_kernels_match_ours(flags, te_ranks, corpus, tmp_path):
    flags = f"--train-iters 3 {flags} --data-path {corpus}"
    on_cpu, start = flags.replace("--use-te-activation-func", ""), f"--load {tmp_path} --finetune"
    train(on_cpu, f"--train-iters 1 --save {tmp_path}")
    (theirs,) = te_ranks.run(1, train, flags, start)
    assert largest_difference(theirs, train(on_cpu, start)) < TOLERANCE


@pytest.mark.parametrize("impl", ["torch", "local"])
def test_the_other_kernels_on_a_gpu_node_match_the_cpus(impl, te_ranks, corpus):
    flags = f"{LLAMA} --window-size 9,0 --data-path {corpus} --transformer-impl {impl}"
    assert largest_difference(te_ranks.run(1, train, flags)[0], train(flags)) < TOLERANCE
