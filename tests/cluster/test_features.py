"""Each feature on Transformer Engine, against our kernels on a CPU or against transformers."""

import json
import sys
import tarfile
from contextlib import chdir

import pytest

from megatron_ext.cli import main
from tests.convert.test_trained import FINETUNE, their_loss
from tests.convert.test_trained import run as run_on_one_sample
from tests.convert.tiny_models import save_model, tensors_in
from tests.features.retro.test_training import RETRO
from tests.features.retro.test_training import run as run_retro
from tests.golden import runs
from tests.harness.matrix import PP, SHARDED, SP, TP
from tests.harness.processes import ROOT, TORCHRUN, free_port, run_together
from tests.harness.runs import attempt, largest_difference, stored_weights, train
from tests.harness.tuning import TUNING, tune
from tests.harness.workloads import LORA, WORKLOADS, largest_gap, numbers_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda each: each.__name__)
def test_a_feature_gives_the_cpus_numbers(workload, inputs, te_ranks):
    (numbers,) = te_ranks.run(1, numbers_of, workload, inputs)
    assert largest_gap(numbers, numbers_of(workload, inputs)) < 2e-4


@pytest.mark.parametrize("layout", [TP, SP, PP])
def test_sft_with_adapters_on_two_ranks(layout, inputs, te_ranks):
    flags = f"--sft --data-path {inputs}/chats.jsonl --chat-template {inputs}/template {LORA}"
    record = te_ranks.run(2, tune, inputs / "llama", flags, layout)[-1]
    assert largest_difference(record, tune(inputs / "llama", flags)) < 1e-4


def test_adapters_and_their_sharded_state_move_to_te(inputs, te_ranks, tmp_path):
    flags = f"--data-path {inputs}/corpus {LORA} {SHARDED} --train-iters 4"
    whole = tune(inputs / "llama", flags, f"--save {tmp_path} --save-interval 2")
    (rest,) = te_ranks.run(1, tune, inputs / "llama", flags, f"--load {tmp_path} --ckpt-step 2")
    assert rest.losses == pytest.approx(whole.losses[2:], abs=1e-4)


def test_retro_on_a_project_and_two_ranks(project, te_ranks, tmp_path):
    run_retro(project, RETRO, f"--save {tmp_path} --position-embedding-type rope")
    flags = f"--load {tmp_path} --use-checkpoint-args --finetune"
    record = te_ranks.run(2, run_retro, project, flags, TP)[0]
    assert largest_difference(record, run_retro(project, flags)) < 1e-4


@pytest.mark.parametrize("case", ["deepseek-v2-lite", "deepseek-v2-groups", "qwen3-moe"])
def test_an_import_has_transformers_loss_and_exports_whole(case, te_ranks, tmp_path):
    source = save_model(case, tmp_path / "source")
    main(["import-hf", str(source), f"{tmp_path}/in"])
    flags = f"--load {tmp_path}/in --padded-vocab-size 259 --lr 0 --save {tmp_path}/run"
    (record,) = te_ranks.run(1, run_on_one_sample, flags, FINETUNE)
    assert record.losses[0] == pytest.approx(their_loss(source), abs=1e-5)
    main(["export-hf", f"{tmp_path}/run", f"{tmp_path}/out"])
    assert tensors_in(tmp_path / "out") == tensors_in(source)


def test_a_query_norm_is_never_left_out_in_silence(te_ranks, tmp_path):
    with tarfile.open(ROOT / "tests/golden/b97ff38/files.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    flags = f"{runs.RUNS['latent-te'].command} --load latent-te --finetune"
    for more in (f"{SP} --parallel-linear-impl overlap", "--transformer-impl torch"):
        message = te_ranks.run(2, attempt, run_in, tmp_path, f"{flags} {more}")[0]
        assert "has a norm inside linear_q_proj" in message


def run_in(folder, words):
    with chdir(folder):
        runs.run_command(words)


def test_the_command_under_torchrun(inputs, tmp_path):
    """It resumes a CPU's run with TP 2 + SP, and makes that run's next update."""
    flags = f"--data-path {inputs}/corpus --lr 1e-3 --make-vocab-size-divisible-by 128"
    tune(inputs / "llama", flags, f"--save {tmp_path}/a --save-interval 2")
    resume = f"--load {tmp_path}/a --ckpt-step 2 --save {tmp_path}/b {SP}"
    launcher = [*TORCHRUN, f"--master-port={free_port()}", "--nproc-per-node=2", "--module"]
    with chdir(ROOT):
        (result,) = run_together(
            [*launcher, "tests.te_on_cpu", "train", *f"{TUNING} {flags} {resume}".split()]
        )
    assert result.returncode == 0, result.stdout
    assert "transformer_engine" in result.stdout and "was saved on a CPU" in result.stdout
    assert "CUDA had started" not in result.stdout
    ours, theirs = (stored_weights(tmp_path / run / "iter_0000003") for run in "ab")
    assert max(abs(ours[name][:259] - theirs[name][:259]).max() for name in ours) < 1e-5
    assert json.loads((tmp_path / "b/metrics.jsonl").read_text().splitlines()[-1])["step"] == 3


def test_what_needs_no_gpu_also_runs_on_a_gpu_node(inputs, tmp_path):
    command = [sys.executable, "-m", "tests.te_on_cpu"]
    with chdir(ROOT):
        results = run_together(
            [*command, "export-hf", inputs / "llama", tmp_path / "out", "--verify"],
            [*command, "plan", "--config=deepseek-v2-lite", "--world-size=8"],
        )
    assert [result.returncode for result in results] == [0, 0], results


def masks_in_batches(flags, brings_step):
    """Whether the samples hold a dense mask."""
    from megatron.training.callbacks import Callback
    from megatron.training.global_vars import get_run_config

    seen = []

    class Witness(Callback):
        def on_train_start(self, context):
            seen.append(get_run_config().data.creates_attention_mask())

    def step(iterator, model):
        batch = next(iterator)
        inputs = [batch[name] for name in ("tokens", "position_ids", "attention_mask")]
        losses = model(*inputs, labels=batch["labels"])
        return losses, lambda losses: (losses.mean(), {"lm loss": losses.mean().detach()})

    train(flags, callbacks=[Witness()], forward_step=step if brings_step else None)
    return seen[0]


def test_the_dense_mask_is_built_only_for_a_callers_own_step(te_ranks):
    flags = "--mock-data --train-iters 1"
    found = [te_ranks.run(1, masks_in_batches, flags, own)[0] for own in (False, True)]
    assert found == [False, True]


def patches_of_a_run(flags):
    from megatron.training.callbacks import Callback

    from megatron_ext.compat.patch import live_patches

    stand_ins = live_patches()  # Those that make this worker a GPU node.
    names = set()

    class Spy(Callback):
        def on_train_step_end(self, context):
            names.update(patch.name for patch in live_patches() if patch not in stand_ins)

    train(flags, callbacks=[Spy()])
    return names


def test_a_plain_run_has_at_most_four_patches(te_ranks, corpus, tmp_path):
    flags = (
        f"--data-path {corpus} --bf16 --use-distributed-optimizer --save {tmp_path} --auto-resume"
    )
    flags += " --override-opt-param-scheduler"
    first, resumed = (
        te_ranks.run(1, patches_of_a_run, f"{flags} --train-iters {n}")[0] for n in (1, 2)
    )
    assert first == {"prebuilt-dataset-helpers", "our-tokenizer", "atomic-save"}
    assert resumed == first | {"partial-load"}
