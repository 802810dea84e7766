"""On a GPU with Transformer Engine, `pretrain()` gets what upstream's own functions build."""

import dataclasses
import functools

import pytest
from megatron.training import argument_utils, arguments

from megatron_ext.arguments.parsing import read_command
from megatron_ext.compat.patch import Situation
from megatron_ext.compat.patches import patched
from megatron_ext.job.start import prepare
from megatron_ext.launch.machine import Machine
from tests.harness.commands import UPSTREAM_COMMANDS


def comparable(value):
    """Initializers are partials, which compare by identity."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value), comparable(vars(value))
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    return value


@pytest.mark.parametrize("flags", UPSTREAM_COMMANDS.values(), ids=UPSTREAM_COMMANDS)
def test_the_config_for_a_cluster_is_upstreams(flags, argv, monkeypatch):
    # The one default that differs: TE ignores the dense mask, so we do not build it.
    argv(f"{flags} --no-create-attention-mask-in-dataloader")
    monkeypatch.setenv("WORLD_SIZE", "64")
    command = read_command(flags.split())
    ours = prepare(command, Machine.cluster()).config
    assert command.problems == []

    with patched(Situation(command.args, is_running=False, assumes_a_cluster=True)):
        args = arguments.validate_args(arguments.parse_args())
        upstreams = argument_utils.pretrain_cfg_container_from_args(
            args,
            argument_utils.gpt_config_from_args(args),
            data_cfg=argument_utils.gpt_data_config_from_args(args),
        )
    assert comparable(ours) == comparable(upstreams)
    assert ours.model.transformer.transformer_impl == "transformer_engine"
    assert ours.dist.distributed_backend == "nccl"
    assert ours.model.transformer.gradient_accumulation_fusion


def test_transformer_engine_without_apex_loses_only_apexs_fusions(argv, monkeypatch):
    monkeypatch.setattr(Machine, "has", lambda self, module: False)
    command = read_command([*UPSTREAM_COMMANDS["llama"].split(), "--world-size=64"])
    model = prepare(command, Machine.cluster()).config.model.transformer
    assert not model.gradient_accumulation_fusion
    assert model.apply_rope_fusion and model.transformer_impl == "transformer_engine"
