"""Command lines that were written for earlier releases."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_ext import pretrain
from megatron_ext.arguments.legacy.flags import MIGRATIONS
from megatron_ext.arguments.parser import build_parser
from megatron_ext.arguments.parsing import read_command
from megatron_ext.features.batch_ramp import ramp_thresholds
from megatron_ext.features.older_defaults import CHANGES
from tests.harness.checking import judged
from tests.harness.ranks import dist_url

MOE = "--num-experts 4 --disable-bias-linear"


def test_the_table_is_about_flags_that_left_and_points_to_flags_that_exist():
    flags = build_parser(None)._option_string_actions
    for key, fate in MIGRATIONS.items():
        assert "=" in key or key not in flags or key == "--kitchen-config-file", key
        if fate.kind == "renamed":
            assert fate.text.split()[0] in flags, key
    assert {change.dest for change in CHANGES} <= {action.dest for action in flags.values()}


@pytest.mark.parametrize(
    ("words", "dest", "value"),
    [
        ("--s3-cache-path cache", "object_storage_cache_path", "cache"),
        ("--layernorm_epsilon=1e-6", "layernorm_epsilon", 1e-6),
        ("--moe-token-dispatcher-type alltoall_seq", "moe_token_dispatcher_type", "alltoall"),
        ("--fp8-hybrid", "fp8", "hybrid"),
    ],
)
def test_a_renamed_flag_is_translated_with_a_notice(words, dest, value):
    command = read_command(words.split())
    assert getattr(command.args, dest) == value and not command.problems
    assert " is now " in command.notices[0]


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        ("--use-mpi", "--use-mpi is dropped"),
        ("--no-async-tensor-model-parallel-allreduce", "it was already ignored"),
        ("--use-legacy-models", "built as a Megatron-core model"),
        ("--eval-iters -1", "turns evaluation off"),
        (
            "--use-legacy-models --transformer-impl local --normalization RMSNorm "
            "--tensor-model-parallel-size 2 --sequence-parallel",
            "local becomes torch",
        ),
        ("--use-custom-fsdp --bf16 --ckpt-format torch_dist", "fsdp_dtensor"),
        ("--use-megatron-fsdp --bf16 --megatron-fsdp-main-grads-dtype bf16", "it is on"),
    ],
)
def test_an_older_way_of_saying_things_passes_with_a_notice(flags, notice):
    findings = judged(flags)
    assert findings.errors == [] and notice in " ".join(findings.notices)


@pytest.mark.parametrize(
    ("flags", "way_out"),
    [
        ("--moe-token-dropping", "--moe-expert-capacity-factor"),
        ("--ckpt-format zarr", "Use torch_dist"),
    ],
)
def test_a_flag_that_is_gone_is_refused_with_the_way_out(flags, way_out):
    assert way_out in judged(flags).errors[0]


def test_a_release_restores_its_defaults_but_not_over_a_typed_flag():
    args = read_command(f"{MOE} --megatron-version 0.11 --eval-interval 7".split()).args
    assert (args.moe_token_dispatcher_type, args.moe_grouped_gemm) == ("allgather", False)
    assert args.eval_interval == 7
    today = read_command(f"{MOE} --megatron-version 0.21".split()).args
    assert today.moe_token_dispatcher_type == "alltoall"
    assert "from 0.10 to 0.21" in judged("--megatron-version 0.9").errors[0]


def test_an_older_flag_warns_of_the_changed_defaults_that_affect_the_run():
    def warning(flags):
        return " ".join(note for note in judged(flags).notices if "dates this script" in note)

    assert "moe_token_dispatcher_type was allgather" in warning(f"{MOE} --moe-extended-tp")
    assert "moe_token_dispatcher_type" not in warning("--moe-extended-tp")
    assert not warning(MOE) and not warning(f"{MOE} --moe-extended-tp --megatron-version 0.21")


@given(st.integers(1, 8), st.integers(1, 8), st.integers(1, 9), st.integers(1, 500), st.data())
def test_the_ramp_follows_the_older_formula(start, increment, rises, samples, data):
    final = start + rises * increment
    consumed = data.draw(st.integers(0, 2 * samples))
    schedule = ramp_thresholds(start, increment, samples, final)
    size = schedule[max(at for at in schedule if at <= consumed)]
    assert size == min(final, start + consumed * rises // samples * increment)


def batch_sizes(flags):
    from megatron.core.num_microbatches_calculator import get_current_global_batch_size
    from megatron.training.callbacks import Callback

    sizes = []

    class Watcher(Callback):
        def on_train_step_end(self, context):
            sizes.append(get_current_global_batch_size())

    pretrain([*flags.split(), "--dist-url", dist_url()], callbacks=[Watcher()])
    return sizes


@pytest.mark.parametrize(("length", "last"), [("--train-iters 9", 8), ("--train-samples 40", 4)])
def test_the_batch_size_ramps(length, last, ranks, tmp_path):
    flags = "--config tiny --micro-batch-size 2 --global-batch-size 8 --rampup-batch-size 2 2 18"
    flags += f" {length} --save {tmp_path}"
    assert ranks.run(1, batch_sizes, flags) == [[2, 2, 2, 4, 4, 6, 8, 8, last]]
