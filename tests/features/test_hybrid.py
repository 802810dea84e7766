"""Hybrid models: judged for a cluster, and trained where their layers exist."""

import shlex
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_ext.arguments.parsing import read_command
from megatron_ext.inference.loading import open_checkpoint
from megatron_ext.job.start import prepare
from megatron_ext.kernels.state_space import state_space_scan
from megatron_ext.launch.environment import restoring_environment
from megatron_ext.launch.machine import Machine
from megatron_ext.models import head
from megatron_ext.preflight.planning.plan import plan
from tests.harness.checking import SOUND, judged
from tests.harness.runs import LLAMA, TINY, attempt, largest_difference, train
from tests.inference.test_decoding import PROMPTS, tokens, uncached_greedy

HYBRID = SOUND.replace("--num-layers 4", "")
SPEC = "--spec megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec"
OLD_SPEC = "--spec megatron.core.models.mamba.mamba_layer_specs mamba_stack_spec"
STAGES = "--pipeline-model-parallel-size 2"
MTP = "--mtp-num-layers 1 --position-embedding-type rope"
MAMBA = "--mamba-head-dim 16 --mamba-num-groups 2"


@pytest.mark.parametrize(
    ("flags", "pattern"),
    [
        (f"--hybrid-layer-pattern M*|M-|M*|M- --pipeline-model-parallel-size 2 {SPEC}", None),
        ("--hybrid-override-pattern M*M-", "M*M-"),
        ("--num-layers 8 --hybrid-attention-ratio 0.125 --hybrid-mlp-ratio 0.25", "MMM-*MM-"),
        (f"--num-layers 3 {OLD_SPEC}", "MMM"),
    ],
)
def test_a_cluster_gets_upstreams_own_config(flags, pattern):
    from megatron.training.models.hybrid import HybridModelBuilder

    command = read_command(f"{HYBRID.replace('--skip-files', '')} {MAMBA} {flags}".split())
    command.args.world_size = 2
    with restoring_environment():
        configs = prepare(command, Machine.cluster())
    assert command.problems == [] and "no effect" not in " ".join(command.notices)
    assert configs.config.model.get_builder_cls() is HybridModelBuilder
    assert configs.config.model.hybrid_layer_pattern == (pattern or flags.split()[1])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("M*X", "--hybrid-layer-pattern 'M*X'"),
        ("M*E", "needs --num-experts"),
        ("M*M --pipeline-model-parallel-size 2", "Put a | between them"),
        ("M* --mtp-num-layers 1 --position-embedding-type rope", "each MTP depth"),
        ("M* --tensor-model-parallel-size 4", "Mamba's 8 heads must divide"),
        ("M* --position-embedding-type rope --use-rope-scaling", "not support --use-rope-scaling"),
        ("M- --lora-rank 2 --lora-targets q --pretrained-checkpoint base", "has no attention"),
        (f"M*|M*/M {STAGES} --position-embedding-type none --save out", "Pass --untie-embeddings"),
        ("*- --multi-latent-attention", "Write + for latent attention"),
        (
            "*- --experimental-attention-variant gated_delta_net --linear-attention-freq 2",
            "no layer",
        ),
        (f"*- {MTP} --mtp-hybrid-override-pattern *E", "needs --num-experts"),
        ("'' --num-layers 2", "has no layer"),
        ("M* --hybrid-mlp-ratio 0.5", "conflict"),
        ("K* --device cpu", "its K layers need a GPU with Transformer Engine, and flash-linear"),
        ("M* --transformer-impl torch --context-parallel-size 2 --world-size 2", "Mamba on"),
    ],
)
def test_what_would_fail_on_the_cluster_is_found(flags, message):
    (error,) = judged(f"{MAMBA} --hybrid-layer-pattern {flags}", base=HYBRID).errors
    assert message in error


@pytest.mark.parametrize("flag", ["--no-moe-grouped-gemm", "--fp8-output-proj"])
def test_what_upstreams_hybrid_ignores_gets_a_note(flag):
    findings = judged(f"--hybrid-layer-pattern *E --num-experts 2 {flag}", base=HYBRID)
    assert f"{flag} has no effect" in " ".join(findings.notices)


@pytest.mark.slow
def test_a_gpts_checkpoint_is_held_against_the_pattern(corpus, tmp_path, capfd):
    flags = f"{LLAMA} --data-path {corpus} --train-iters 2"
    train(flags, f"--num-layers 2 --save {tmp_path}")
    flags += f" --pretrained-checkpoint {tmp_path} --dist-ckpt-strictness log_all"
    assert "has room for 3" in attempt(train, flags, "--hybrid-layer-pattern *-*-*-")
    capfd.readouterr()
    train(flags, "--hybrid-layer-pattern *-*-")
    assert "also takes the GPT's optimizer state" in "".join(capfd.readouterr())
    fresh = train(flags, "--hybrid-layer-pattern *-*- --no-load-optim")
    assert largest_difference(fresh, train(flags, "--num-layers 2")) < 1e-5


def test_an_older_spelling_goes_with_its_own_checkpoints_arguments(corpus, tmp_path):
    flags = f"{LLAMA} --data-path {corpus} --train-iters 2 --hybrid-override-pattern *-"
    first = train(flags, f"--save {tmp_path}")
    tuned = train(flags, f"--load {tmp_path} --finetune --use-checkpoint-args")
    assert tuned.losses[0] < first.losses[0]


def test_two_half_layers_learn_as_a_gpts_layer_does(corpus):
    flags = f"{LLAMA} --data-path {corpus} --train-iters 3"
    hybrid = train(flags, "--hybrid-layer-pattern *-*-")
    assert any(".final_norm." in name for name in hybrid.weights)
    assert largest_difference(hybrid, train(flags, "--num-layers 2")) < 1e-5


def test_transformer_engine_and_a_cpu_resume_each_others_run(te_ranks, corpus, tmp_path, refusal):
    flags = f"""
        {LLAMA} --data-path {corpus} --train-iters 3 --hybrid-layer-pattern *-*E/*E {SPEC}
        --num-experts 2 --qk-layernorm --save-interval 1
    """
    (on_te,) = te_ranks.run(1, train, flags, f"--save {tmp_path}/te")
    on_cpu = train(flags, f"--load {tmp_path}/te --ckpt-step 1 --save {tmp_path}/cpu")
    (back,) = te_ranks.run(1, train, flags, f"--load {tmp_path}/cpu --ckpt-step 2")
    assert on_cpu.losses == pytest.approx(on_te.losses[1:], abs=1e-4)
    assert back.losses == pytest.approx(on_te.losses[2:], abs=1e-4)

    assert "The nearest is nemotron_h" in refusal(f"export-hf {tmp_path}/cpu {tmp_path}/hf")


def test_a_gpu_without_mambas_library_says_so(te_ranks):
    flags = f"--mock-data --hybrid-layer-pattern M*M- {MAMBA}"
    assert "its M layers need mamba-ssm" in te_ranks.run(1, attempt, train, flags)[0]


RECURRENT = """
    --hybrid-layer-pattern MG*-|GME --mamba-num-heads 4 --mamba-head-dim 8 --mamba-num-groups 2
    --mamba-state-dim 4 --linear-num-key-heads 2 --linear-num-value-heads 4 --num-experts 2
    --linear-key-head-dim 4 --linear-value-head-dim 8 --pipeline-model-parallel-size 2
"""


def test_recurrent_layers_train_alike_on_stages_and_the_plan_has_their_weights(
    ranks, corpus, tmp_path
):
    flags = f"{LLAMA} {RECURRENT} --data-path {corpus} --train-iters 2 --reset-attention-mask"
    first, last = ranks.run(2, train, flags, f"--save {tmp_path} --save-interval 1")
    alone = "--hybrid-layer-pattern MG*-GME --pipeline-model-parallel-size 1"
    again = train(flags, alone, f"--load {tmp_path} --ckpt-step 1")
    assert again.losses == pytest.approx(last.losses[1:], abs=1e-5)

    planned, _ = plan(shlex.split(f"{TINY} {flags} --device cpu --world-size 2"))
    built = [sum(each.nbytes for each in stage.weights.values()) for stage in (first, last)]
    assert [stage["weights"] for stage in planned["memory"]["torch"]["stages"]] == built

    with open_checkpoint(tmp_path) as model:
        assert model.has_cache
        assert tokens(model) == [[uncached_greedy(model, prompt, 12)] for prompt in PROMPTS]


def test_the_loss_of_a_hybrid_model_needs_no_logits(corpus):
    with mock.patch.object(head, "linear_cross_entropy", wraps=head.linear_cross_entropy) as fused:
        train(LLAMA, f"--data-path {corpus} --train-iters 1 --hybrid-layer-pattern *-")
    assert fused.called


@given(st.integers(1, 150), st.integers(0, 150), st.integers(0, 99))
def test_the_chunked_scan_is_the_recurrence(length, cut, seed):
    torch.manual_seed(seed)
    inputs, steps, rates = torch.randn(2, length, 4, 3), torch.rand(2, length, 4), -torch.rand(4)
    writes, reads = torch.randn(2, 2, length, 2, 5)
    state, expected = torch.zeros(2, 4, 3, 5), []
    for x, dt, b, c in zip(
        *(each.unbind(1) for each in (inputs, steps, writes, reads)), strict=True
    ):
        b, c = (each.repeat_interleave(2, dim=1) for each in (b, c))
        decay = (dt * rates).exp()[..., None, None]
        state = decay * state + torch.einsum("bh,bhp,bhn->bhpn", dt, x, b)
        expected.append(torch.einsum("bhpn,bhn->bhp", state, c))
    found, carried = [], None
    for part in filter(lambda part: range(length)[part], (slice(cut), slice(cut, None))):
        sequences = inputs[:, part], steps[:, part], rates, writes[:, part], reads[:, part]
        output, carried = state_space_scan(*sequences, carried)
        found.append(output)
    torch.testing.assert_close(torch.cat(found, 1), torch.stack(expected, 1), atol=1e-4, rtol=1e-4)
