"""Every parallel layout against one process, over gloo."""

import numpy as np
import pytest

from tests.harness.matrix import CASES, CP, FULL_RECOMPUTE, PP, SP, TOLERANCE, TP, Matrix
from tests.harness.runs import (
    DEEPSEEK,
    DROPOUT,
    GPT2,
    LATENT,
    LLAMA,
    TINY,
    train,
)


@pytest.fixture(scope="module")
def matrix(ranks, corpus, tmp_path_factory):
    return Matrix(ranks, corpus, tmp_path_factory.mktemp("starts"))


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.slow
def test_a_layout_matches_one_process(case, matrix):
    assert matrix.difference(case) < TOLERANCE


def test_upstreams_layers_can_save_tied_mtp_across_stages(ranks, corpus, tmp_path):
    flags = "--transformer-impl local --position-embedding-type rope --mtp-num-layers 1"
    flags += f" {PP} --data-path {corpus} --train-iters 2"
    whole = ranks.run(2, train, flags, f"--save {tmp_path} --save-interval 1")[-1]
    resumed = ranks.run(2, train, flags, f"--load {tmp_path} --ckpt-step 1")[-1]
    assert resumed.losses == whole.losses[1:]


# Two steps of two micro-batches, and no validation, which these tests do not look at.
BRIEF = "--train-iters 2 --global-batch-size 4 --eval-iters 0"
SELECTIVE = "--recompute-granularity selective --recompute-modules core_attn layernorm"
RECOMPUTE = {
    "full": FULL_RECOMPUTE,
    "selective": f"{SELECTIVE} mlp moe mla_up_proj",
    "mtp-norm": "--recompute-mtp-norm",
    "mtp-layer": "--recompute-mtp-layer",
    "mtp-both": "--recompute-mtp-norm --recompute-mtp-layer",
}


@pytest.mark.parametrize("layout", [SP, CP], ids=["sp", "cp"])
def test_with_dropout_recomputing_changes_no_gradient(layout, ranks, corpus):
    flags = f"{DEEPSEEK} {DROPOUT} {layout} --data-path {corpus} {BRIEF}"
    kept = ranks.run(2, train, flags)
    for name, recompute in RECOMPUTE.items():
        for record, reference in zip(ranks.run(2, train, flags, recompute), kept, strict=True):
            assert record.losses == pytest.approx(reference.losses, abs=1e-5), name
            for weight, gradient in reference.gradients.items():
                np.testing.assert_allclose(
                    record.gradients[weight], gradient, atol=1e-5, err_msg=f"{name}: {weight}"
                )


@pytest.mark.parametrize(
    "flags",
    [
        f"{GPT2} {TP}",
        f"{GPT2} {SP} --parallel-linear-impl overlap",
        f"{LLAMA} --qk-layernorm {TP}",
        f"{LATENT} --mtp-num-layers 1 {TP}",
        f"{DEEPSEEK} {SP}",
        f"{DEEPSEEK} {CP}",
    ],
    ids=["tp", "overlap", "qk-norm", "latent-tp", "deepseek-sp", "deepseek-cp"],
)
def test_with_dropout_replicated_weights_stay_equal(flags, ranks, corpus):
    first, second = ranks.run(2, train, flags, DROPOUT, f"--data-path {corpus} {BRIEF}")
    replicated = first.weights.keys() - (set() if CP in flags else first.sharded)
    assert replicated
    for name in replicated:
        np.testing.assert_array_equal(first.weights[name], second.weights[name], name)


@pytest.mark.parametrize("depths", ["--mtp-num-layers 1", "--num-nextn-predict-layers 1"])
def test_mtp_across_stages_keeps_one_embedding_and_resumes_exactly(depths, ranks, corpus, tmp_path):
    flags = f"{LLAMA} {depths} {PP} {DROPOUT} --data-path {corpus}"
    first, last = ranks.run(2, train, flags, f"--save {tmp_path} --save-interval 3")
    name = "0.embedding.word_embeddings.weight"
    if "nextn" in depths:
        assert name not in last.weights
    else:
        np.testing.assert_array_equal(first.weights[name], last.weights[name])
    resumed = ranks.run(2, train, flags, f"--load {tmp_path} --ckpt-step 3")[-1]
    assert resumed.losses == last.losses[3:]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--experimental-attention-variant dsa",
            "dsa is not supported by --transformer-impl torch",
        ),
        ("--window-size 4,4", "which looks ahead"),
        ("--vision-pretraining", "not supported by this GPT launcher"),
        (
            f"--world-size 2 {CP} --transformer-impl local",
            "not supported by --transformer-impl local",
        ),
        (f"--world-size 2 {TP} --num-experts 2", "needs --sequence-parallel"),
        ("--world-size 8 --context-parallel-size 8 --cp-comm-type a2a", "Use all_gather"),
        ("--cp-comm-type ring", "choose from p2p"),
    ],
)
def test_what_the_kernels_lack_is_refused_by_name(flags, message, refusal):
    assert message in refusal(f"train {TINY} --mock-data {flags}")
