"""`megatron-ext check` on users' mistakes."""

import json
import os
import shlex

import pytest

from megatron_ext.cli import main
from tests.harness.checking import SOUND, judged
from tests.harness.commands import UPSTREAM_COMMANDS

MASKED_MTP = "--mtp-num-layers 1 --position-embedding-type rope --reset-attention-mask"


@pytest.mark.parametrize("name", UPSTREAM_COMMANDS)
def test_a_cluster_command_passes_without_a_gpu(name):
    environment = dict(os.environ)
    assert judged(UPSTREAM_COMMANDS[name], base="--skip-files --world-size 64").errors == []
    assert dict(os.environ) == environment


@pytest.mark.parametrize(
    "flags",
    [
        "--micro_batch_size 2 --local_rank=0",
        "--tensor-model-parallel-size 2",
        "--bf16 --use-distributed-optimizer --use-precision-aware-optimizer --exp-avg-dtype bf16",
        "--bf16 --use-megatron-fsdp --world-size 8",
        "--deterministic-mode --num-experts 4 --disable-bias-linear --moe-router-fusion",
        "--tokenizer-type Llama3Tokenizer --tokenizer-model tokenizer.model --extra-vocab-size 9",
    ],
)
def test_what_is_sound_passes(flags):
    assert judged(flags).errors == []


@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        ("--num-attention-heads 5", ["--hidden-size 64", "--num-attention-heads 5"]),
        ("--global-batch-size 7", ["--global-batch-size 7", "6 or 8"]),
        ("--world-size 3 --tensor-model-parallel-size 2", ["--world-size 3", "-size 2"]),
        ("--fp16 --bf16", ["--fp16 and --bf16 conflict"]),
        ("--group-query-attention", ["needs --num-query-groups"]),
        ("--hidden-dropout 10", ["--hidden-dropout 10 must be"]),
        ("--lr nan", ["--lr nan must be"]),
        ("--mtp-num-layers -1", ["--mtp-num-layers -1 must be"]),
        ("--split 90,-5,15", ["--split 90,-5,15 must be"]),
        ("--mtp-num-layers 1", ["needs --position-embedding-type rope"]),
        ("--hiden-size 64", ["Did you mean --hidden-size?"]),
        ("--lr-warmup-iters 50", ["--lr-warmup-iters 50", "--train-iters 10"]),
        ("--seq-length 64", ["--seq-length 64", "--max-position-embeddings 32"]),
        ("--overlap-param-gather", ["--overlap-param-gather"]),
        ("--rampup-batch-size 2 4 100 --global-batch-size 8", ["must reach the final size"]),
        ("--window-size 128 --device cpu", ["must be LEFT,RIGHT"]),
        ("--num-experts 4 --moe-router-topk 8", ["--moe-router-topk 8 is above --num-experts 4"]),
        ("--num-experts 4 --moe-layer-freq 0", ["--moe-layer-freq 0 must be"]),
        ("--num-experts 4 --moe-layer-freq [1,1,1]", ["a list for all 4 layers"]),
        ("--num-experts 4 --moe-aux-loss-coeff -1", ["must be 0 or more"]),
        ("--step-batch-size-schedule '0:4 256:5'", ["a multiple of 2"]),
        ("--seed 99999999999", ["must be at most"]),
        ("--start-weight-decay 0.5", ["--weight-decay-incr-style"]),
        ("--data-path", ["needs at least one value"]),
        ("--profile --profile-ranks 3", ["names no rank"]),
        (f"{MASKED_MTP} --transformer-impl local", ["would cross the documents"]),
        (f"{MASKED_MTP} --device cpu --mtp-kl-loss-weight 0.1", ["would cross the documents"]),
        ("--use-checkpoint-args --lr", ["needs a value"]),
    ],
)
def test_a_mistake_is_one_error_that_names_the_flags(flags, parts):
    (error,) = judged(flags).errors
    assert [part for part in parts if part not in error] == [], error


def test_data_must_be_named():
    (error,) = judged("", base=SOUND.replace("--mock-data", "")).errors
    assert "--data-path" in error and "--mock-data" in error


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        ("--lr 0.5", "--lr 1e-3 is repeated as --lr 0.5; the last one wins"),
        ("--num-query-groups 2", "switches on --group-query-attention"),
        ("--rotary-base 5", "--rotary-base has no effect"),
        ("--rope-scaling-factor 4", "no effect without --use-rope-scaling"),
        ("--mtp-loss-scaling-factor 0.5", "no effect without --mtp-num-layers"),
        ("--recompute-num-layers 1", "no effect without --recompute-granularity full"),
        ("--dist-ckpt-format torch", "--dist-ckpt-format has no effect"),
        ("--profile --profile-dir traces", "the run ends before --profile-step-start 10"),
        ("--save-interval 5", "no effect without --save"),
        ("--reset-attention-mask --attention-backend flash", "to keep documents apart"),
    ],
)
def test_a_flag_that_would_be_lost_gets_a_notice(flags, notice):
    findings = judged(flags)
    assert findings.errors == [] and notice in " ".join(findings.notices)


def test_all_problems_are_listed_at_once_and_training_lists_the_same(refusal):
    flags = "--num-attention-heads 5 --fp16 --bf16 --hidden-dropout 10 --tpyo"
    checked = refusal(f"check {SOUND} {flags}")
    assert checked.count("error:") == 4
    assert refusal(f"train {SOUND.replace('--skip-files', '')} {flags}") == checked


def test_faults_that_upstream_would_find_one_by_one_are_listed_together():
    flags = "--expert-model-parallel-size 2 --hidden-dropout 2 --tp-comm-overlap --seq-length 64"
    assert len(judged(f"{flags} --overlap-param-gather --recompute-granularity full").errors) == 6


def test_a_load_folder_without_a_checkpoint_is_never_passed_in_silence(tmp_path):
    def findings(flags):
        return judged(flags, base=SOUND.replace("--skip-files", ""))

    assert "random weights" in findings(f"--load {tmp_path}").notices[-1]
    assert "random weights" in findings(f"--load {tmp_path} --skip-train").errors[0]
    (tmp_path / "model.safetensors").touch()
    assert "random weights" in findings(f"--load {tmp_path}").errors[0]
    assert findings(f"--load {tmp_path} --save {tmp_path}").errors == []


def test_without_files_a_checkpoints_model_is_not_asked_for():
    assert judged("--use-checkpoint-args --load run --mock-data", base="--skip-files").errors == []


def test_the_cpu_is_judged_as_a_cpu():
    assert "swapped: --fp8-format hybrid off" in " ".join(
        judged("--device cpu --bf16 --fp8-format hybrid").notices
    )


def test_json_holds_the_verdict_and_each_values_source(capsys):
    main(shlex.split("check --json --config tiny --seed 7 --train-samples 64"))
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] and report["values"]["--seed"] == {"value": "7", "source": "command line"}
    assert report["values"]["--hidden-size"]["source"].startswith("recipe tiny:")


def test_the_printed_command_is_in_todays_flags_and_means_the_same(capsys):
    old = "--config tiny --layernorm_epsilon 1e-6 --use-mpi --save 'a b; c'"
    main(shlex.split(f"check --skip-files --print-command {old}"))
    script, flags = capsys.readouterr().out.split(maxsplit=1)
    assert script == "pretrain_gpt.py" and "--norm-epsilon 1e-6" in flags and "-mpi" not in flags
    assert judged(flags, base="--skip-files").command == judged(old, base="--skip-files").command


def test_the_printed_config_means_the_same(capsys, tmp_path):
    flags = "--config tiny --layernorm_epsilon 1e-6"
    main(shlex.split(f"check --print-config {flags}"))
    (path := tmp_path / "printed.yaml").write_text(capsys.readouterr().out)
    assert judged(f"--config {path}", base="").command == judged(flags, base="").command
