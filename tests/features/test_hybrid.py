"""Hybrid models: judged for a cluster, and trained where their layers exist."""

import shlex

import pytest

from megatron_ext.arguments.parsing import read_command
from megatron_ext.job.start import prepare
from megatron_ext.launch.environment import restoring_environment
from megatron_ext.launch.machine import Machine
from tests.harness.checking import SOUND, judged
from tests.harness.runs import LLAMA, TINY, attempt, largest_difference, train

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
        ("M* --lora-rank 2 --pretrained-checkpoint base", "LoRA needs a GPT"),
        (f"M*|M*/M {STAGES} --position-embedding-type none --save out", "Pass --untie-embeddings"),
        ("*- --multi-latent-attention", "Write + for latent attention"),
        (
            "*- --experimental-attention-variant gated_delta_net --linear-attention-freq 2",
            "no layer",
        ),
        (f"*- {MTP} --mtp-hybrid-override-pattern *E", "needs --num-experts"),
        ("'' --num-layers 2", "has no layer"),
        ("M* --hybrid-mlp-ratio 0.5", "conflict"),
        ("M* --device cpu", "its M layers need a GPU with Transformer Engine, and mamba-ssm"),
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

    assert "holds a hybrid model" in refusal(f"export-hf {tmp_path}/cpu {tmp_path}/hf")
    assert "holds a hybrid model" in refusal(f"generate --load {tmp_path}/cpu --prompt 1")


def test_a_gpu_without_mambas_library_says_so(te_ranks):
    flags = f"--mock-data --hybrid-layer-pattern M*M- {MAMBA}"
    assert "its M layers need mamba-ssm" in te_ranks.run(1, attempt, train, flags)[0]


def test_plan_says_that_it_cannot(refusal):
    assert "not a hybrid model's" in refusal(shlex.split(f"plan {TINY} --hybrid-layer-pattern *-"))
