"""We accept what upstream's parser and validation do, unless it would fail or train wrongly."""

import random
import re

import pytest
import torch

from megatron_ext.arguments.parsing import read_command
from megatron_ext.preflight.check import check
from tests.arguments.random_commands import WORLD_SIZE, random_command
from tests.harness.checking import SOUND, judged

WITH_DATA = SOUND.replace("--mock-data", "")

# Each refusal that upstream's validation lacks, and what becomes of such a run without us.
REASONS = {
    r" -1 must be": "a negative size fails, and a negative rate learns backwards",
    r"(size|layers|heads|groups|channels|rank|dim|topk|instances|threads) 0 must be": "it fails",
    r"(interval|iters|samples|minutes|base|factor|epsilon|std) 0 must be": "it divides by zero",
    r"(dropout|beta.|fraction|percent) \S+ must be": "it is a share, and nothing is learnt",
    r"--ckpt-step 0 must be": "another step is loaded",
    r"--split \S*(-5|1e2)\S* must be": "the shares are misread",
    r"the blend has a weight": "a number is opened as a corpus",
    r"--tokenizer-type \w+ needs": "building the tokenizer fails",
    r"WSD needs|must be shorter than the schedule": "building the scheduler fails",
    r"is not a multiple of|is above --num-(experts|layers)": "building the model fails",
    r"must be even": "the rotation fails",
    r"needs --sequence-parallel": "the experts raise an error in the first step",
    r"not supported by this GPT launcher|not for text GPTs": "it needs another entry point",
    r"not supported by --transformer-impl local": "those layers fail, or leave it out",
    r"is ignored by megatron-core|conflict\. Keep one": "a flag is ignored, for another model",
    r"--group-query-attention needs": "it trains with one group, unasked",
    r"leaves the weights unset": "it trains on garbage",
    r"--moe-use-upcycling works": "upstream calls a model provider that is not there",
    r"names no rank": "no profile is written",
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_each_refusal_of_what_upstream_accepts_has_a_reason(seed):
    draw = random.Random(seed)
    for _ in range(6):
        words = random_command(draw, length=20)
        errors = check(["--skip-files", f"--world-size={WORLD_SIZE}", *words]).errors
        unexplained = [e for e in errors if not any(re.search(reason, e) for reason in REASONS)]
        assert unexplained == [], " ".join(words)


@pytest.mark.parametrize(
    "flags",
    [
        """--split "'99,1,0'" """,
        "--split [90,5,5] --save out --save-interval 0 --fp16 --loss-scale 0 --clip-grad -1",
        "--seq-length 64 --position-embedding-type rope",
        "--moe-router-topk 0 --recompute-num-layers 0 --q-lora-rank -1",
    ],
)
def test_what_upstream_runs_well_is_accepted(flags):
    assert judged(flags).errors == []


@pytest.mark.parametrize(
    "flags",
    [
        "--bf16 --use-megatron-fsdp --save out --async-save --use-persistent-ckpt-worker",
        "--non-persistent-ckpt-type local --non-persistent-local-ckpt-dir fast --enable-msc",
    ],
)
def test_the_cluster_is_taken_to_have_its_libraries(flags):
    assert judged(flags).errors == []


@pytest.mark.parametrize(
    ("value", "flags"), [("1", "--use-megatron-fsdp"), ("32", "--tensor-model-parallel-size 2")]
)
def test_connections_that_upstream_would_refuse_get_a_note(value, flags, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", value)
    assert f"CONNECTIONS={value} is set" in " ".join(judged(flags).notices)
    assert "CONNECTIONS" not in " ".join(judged("").notices)


def test_judging_a_deterministic_command_leaves_this_process_as_it_was():
    before = torch.are_deterministic_algorithms_enabled()
    assert judged("--deterministic-mode").errors == []
    assert torch.are_deterministic_algorithms_enabled() == before


def test_a_whole_number_can_be_written_as_a_config_has_it():
    flags = (
        "--rotary-base 500000.0 --train-iters 1e6 --seed 9007199254740993.0 --profile-ranks 2.5e1"
    )
    args = read_command(flags.split()).args
    values = [args.rotary_base, args.train_iters, args.seed, *args.profile_ranks]
    assert str(values) == "[500000, 1000000, 9007199254740993, 25]"
    for word in ("2.5", "1e-3", "inf", "1e999999999"):
        assert read_command(["--seed", word]).problems == [
            f"--seed {word}: expected a whole number."
        ]


@pytest.mark.parametrize(
    "blend",
    ["a 0.5 b 0.5", "0.5 a b", "0.3 0.7 a b", "1 a 1e-1", "1 2", "'0.5 a 0.5 b'", "-1 a 2 b"],
)
def test_misplaced_weights_are_found_without_the_files(blend):
    (error,) = judged(f"--data-path {blend}", base=WITH_DATA).errors
    assert "blend" in error
