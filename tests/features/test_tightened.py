"""Commands that earlier releases ran, and that upstream's validation now refuses."""

import pytest
from packaging.version import Version

from megatron_ext.arguments.parsing import read_command
from megatron_ext.features.tightened import TightenedRules
from megatron_ext.launch.machine import Machine
from megatron_ext.preflight.cluster import outside_any_job, validate_for_cluster
from tests.arguments.random_commands import BASES, WORLD_SIZE, on_a_cluster, upstream_accepts

SAVE = "--save out --save-interval 40"
FSDP = "--bf16 --use-megatron-fsdp --ckpt-format fsdp_dtensor"
FSDP_IN_FP32 = f"{FSDP} --megatron-fsdp-main-grads-dtype fp32"
UNSHARDED = f"{FSDP_IN_FP32} --data-parallel-sharding-strategy no_shard"
RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
SPLIT = "--tensor-model-parallel-size 2 --sequence-parallel"


def on_the_cluster(flags):
    with outside_any_job():
        command = read_command([*BASES[0], f"--world-size={WORLD_SIZE}", *flags.split()])
        validate_for_cluster(command, skip_files=True)
    return command


@pytest.mark.parametrize(
    ("flags", "dest", "value"),
    [
        (f"{SAVE} --async-save", "use_persistent_ckpt_worker", True),
        (f"{SAVE} --save-retain-interval 100", "save_retain_interval", 200),
        ("--save-retain-interval 100", "save_retain_interval", None),
        ("--replication-jump 4", "replication_jump", None),
        ("--moe-ffn-hidden-size 16", "moe_ffn_hidden_size", None),
        (f"{SPLIT} --num-experts 4", "expert_tensor_parallel_size", 1),
        (f"{SPLIT} --tp-comm-overlap --deterministic-mode", "tp_comm_overlap", False),
        ("--global-batch-size 40 --decrease-batch-size-if-needed", "eval_global_batch_size", 32),
        (f"{RECOMPUTE} --num-experts 4 --moe-layer-recompute", "moe_layer_recompute", False),
        (f"{UNSHARDED} --init-model-with-meta-device", "init_model_with_meta_device", False),
        ("--no-position-embedding", "position_embedding_type", "none"),
        ("--checkpoint-activations", "recompute_granularity", "full"),
        (
            "--activations-checkpoint-method block --checkpoint-num-layers 2",
            "recompute_num_layers",
            2,
        ),
        (f"{FSDP_IN_FP32} --ckpt-format torch_dist", "ckpt_format", "fsdp_dtensor"),
        (f"{FSDP_IN_FP32} --megatron-fsdp-grad-comm-dtype bf16", "grad_reduce_in_bf16", True),
        (
            "--multi-latent-attention --group-query-attention --num-query-groups 2",
            "group_query_attention",
            False,
        ),
    ],
)
def test_it_is_translated_with_a_note(flags, dest, value):
    with on_a_cluster():
        assert not upstream_accepts([*BASES[0], *flags.split()]), "the translation is not needed"
    command = on_the_cluster(flags)
    assert command.problems == [] and getattr(command.args, dest) == value
    assert set(command.notices) - set(on_the_cluster("").notices)


def test_a_format_that_cannot_save_in_the_background_saves_at_once():
    command = on_the_cluster(f"{SAVE} --async-save --ckpt-format torch")  # It fails at the save.
    assert not command.args.async_save and "cannot save in the" in " ".join(command.notices)


@pytest.mark.parametrize(("version", "loss"), [("2.18.0", "native"), ("2.19.0", "te")])
def test_an_older_transformer_engines_loss_gives_way_to_upstreams(version, loss, monkeypatch):
    monkeypatch.setattr("megatron.core.utils.get_te_version", lambda: Version(version))
    command = read_command(["--cross-entropy-loss-fusion", "--cross-entropy-fusion-impl=te"])
    TightenedRules(command).fit(Machine(gpus=1, transformer_engine=True))
    assert command.args.cross_entropy_fusion_impl == loss


@pytest.mark.parametrize(
    "flags",
    [
        "--checkpoint-activations --recompute-granularity selective",
        "--no-position-embedding --position-embedding-type learned_absolute",
    ],
)
def test_a_command_that_contradicts_itself_stays_refused(flags):
    assert on_the_cluster(flags).problems
