"""ZeRO-2 and ZeRO-3 keep their work, and share it with other runs."""

import pytest
import torch
from megatron.training.callbacks import Callback

from megatron_ext.cli import main
from tests.convert.tiny_models import save_model, save_tokenizer
from tests.harness.checking import judged
from tests.harness.matrix import PP, SHARDED, TOLERANCE, TP
from tests.harness.runs import DROPOUT, LLAMA, attempt, largest_difference, train
from tests.harness.tuning import tune

ZERO_2 = "--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads"
ZERO_3 = f"{ZERO_2}_params"
TORCHS = "--use-torch-fsdp2"
OFFLOAD = "--optimizer-cpu-offload --use-precision-aware-optimizer"
EXPERTS = "--num-experts 2 --moe-router-topk 2"


@pytest.fixture
def flags(corpus):
    return (
        f"{LLAMA} --data-path {corpus} --num-layers 2 --global-batch-size 4 --train-iters 4 "
        "--eval-interval 2"
    )


@pytest.mark.parametrize(
    ("sharding", "on_te"),
    [
        (f"{ZERO_3} --async-save", False),
        (f"{ZERO_3} --bf16 {EXPERTS}", False),
        (ZERO_2, False),
        (f"{TORCHS} --async-save", False),
        (f"{TORCHS} --bf16", False),
        (ZERO_3, True),
        (TORCHS, True),
    ],
)
def test_a_resumed_run_is_the_unbroken_one(sharding, on_te, flags, ranks, te_ranks, tmp_path):
    ranks = te_ranks if on_te else ranks
    flags += f" {sharding} {DROPOUT}"
    whole = ranks.run(2, train, flags, f"--save {tmp_path} --save-interval 2")[0]
    rest = ranks.run(2, train, flags, f"--load {tmp_path} --ckpt-step 2")[0]
    assert rest.losses == whole.losses[2:] and rest.gradient_norms == whole.gradient_norms[2:]
    assert rest.validation_losses[-1] == whole.validation_losses[-1]


@pytest.mark.parametrize("sharding", [ZERO_3, TORCHS])
def test_it_matches_one_process_and_resumes_at_another_size(sharding, flags, ranks, tmp_path):
    (plain,) = ranks.run(1, train, flags)
    sharded = ranks.run(2, train, flags, sharding, f"--save {tmp_path} --save-interval 2")[0]
    assert largest_difference(sharded, plain) < TOLERANCE
    again = f"{sharding} --load {tmp_path} --ckpt-step 2"
    (alone,) = ranks.run(1, train, flags, again)
    assert alone.losses == pytest.approx(plain.losses[2:], abs=TOLERANCE)
    (stopped,) = ranks.run(1, train, flags, again, "--lr 0 --override-opt-param-scheduler")
    assert stopped.losses[0] == alone.losses[0] and stopped.losses[1] != alone.losses[1]


def logits_of_export(run):
    import transformers

    main(["export-hf", str(run), f"{run}-hf", "--verify"])
    model = transformers.AutoModelForCausalLM.from_pretrained(f"{run}-hf")
    return model(torch.arange(24)[None]).logits.detach().numpy()


@pytest.mark.parametrize(
    ("family", "sharding", "on_te"),
    [
        ("llama", ZERO_3, False),
        ("llama", TORCHS, False),
        ("gpt2", ZERO_2, False),
        ("mixtral", ZERO_3, False),
        ("llama", f"{ZERO_3} {TP}", False),
        ("mixtral", f"{ZERO_3} --expert-model-parallel-size 2", True),
    ],
)
def test_an_import_is_trained_and_exported_as_a_plain_run_would(
    family, sharding, on_te, corpus, ranks, te_ranks, tmp_path
):
    save_tokenizer(source := save_model(family, tmp_path / "source"))
    ranks.run(1, main, ["import-hf", str(source), f"{tmp_path}/base"])
    flags = f"--data-path {corpus} --lr 1e-3 --moe-aux-loss-coeff 0 --save {tmp_path}"
    (plain,) = ranks.run(1, tune, tmp_path / "base", f"{flags}/plain")
    sharded = (te_ranks if on_te else ranks).run(
        2, tune, tmp_path / "base", f"{flags}/sharded", sharding
    )
    assert largest_difference(sharded[0], plain) < TOLERANCE
    (ours,), (expected,) = (
        ranks.run(1, logits_of_export, tmp_path / name) for name in ("sharded", "plain")
    )
    assert abs(ours - expected).max() < 1e-3


def test_only_weights_cross_between_the_formats(flags, ranks, tmp_path):
    for name, (first, then) in {"to": ("", ZERO_3), "from": (ZERO_3, SHARDED)}.items():
        ranks.run(1, train, flags, first, f"--train-iters 1 --save {tmp_path}/{name}")
        (message,) = ranks.run(1, attempt, train, flags, then, f"--load {tmp_path}/{name}")
        assert "only its weights can be loaded" in message
    start = f"--pretrained-checkpoint {tmp_path}"
    (there,) = ranks.run(1, train, flags, ZERO_3, f"{start}/to")
    (back,) = ranks.run(1, train, flags, SHARDED, f"{start}/from")
    assert largest_difference(there, back) < TOLERANCE


def test_torchs_fsdp_refuses_uneven_shards_before_it_trains(flags, ranks, tmp_path):
    flags += f" --ffn-hidden-size 33 --global-batch-size 6 --save {tmp_path} --train-iters 1"
    message = ranks.run(3, attempt, train, flags, TORCHS)[0]
    ranks.stop()  # They have not closed their process groups.
    assert "do not divide evenly" in message and "Use --use-megatron-fsdp" in message
    assert ranks.run(3, train, flags, ZERO_3)[0].losses and (tmp_path / "iter_0000001").is_dir()


@pytest.mark.parametrize(
    ("flags", "reason"), [(f"{PP} --save s", "overwrite each other"), (OFFLOAD, "cannot copy")]
)
def test_what_cannot_work_is_refused_and_the_distributed_optimizer_is_not(flags, reason):
    flags += " --world-size 2 --bf16"
    assert reason in " ".join(judged(f"{ZERO_3} {flags}").errors)
    assert not judged(f"{SHARDED} {flags}").errors


def offloaded_share(*flags):
    class Shares(Callback):
        def on_train_end(self, context):
            hybrid = context.optimizer.optimizer
            self.share = len(hybrid.gpu_params_map_cpu_copy) / len(hybrid.param_to_inner_param)

    return train(*flags, callbacks=[shares := Shares()]), shares.share


def test_an_offloaded_optimizer_trains_and_resumes(flags, te_ranks, tmp_path):
    flags += f" {SHARDED} --bf16"
    on_the_gpu = te_ranks.run(2, train, flags)[0]
    flags += f" {OFFLOAD} --optimizer-offload-fraction 0.5"
    whole, share = te_ranks.run(2, offloaded_share, flags, f"--save {tmp_path} --save-interval 2")[
        0
    ]
    assert 0 < share < 1 and largest_difference(whole, on_the_gpu) < 1e-2
    rest = te_ranks.run(2, train, flags, f"--load {tmp_path} --ckpt-step 2")[0]
    assert rest.losses == whole.losses[2:]
