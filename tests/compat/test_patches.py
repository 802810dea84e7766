"""Each probe passes while upstream still needs its patch. When one fails, delete the patch."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from megatron.core import num_microbatches_calculator, parallel_state, rerun_state_machine
from megatron.training import global_vars, training

from megatron_ext.compat import assumed, cpu, emerging, on_demand, patches, scripts, writer
from megatron_ext.compat.optimizer import _adopt_saved_state, make_adam_resumable
from megatron_ext.compat.patch import Patch, PatchError, applied, live_patches, returning
from tests.compat import probes

ALL_PATCHES = [
    *patches.PATCHES,
    *cpu.PATCHES,
    *assumed.PATCHES,
    patches.given_tokenizer(None),
    patches.saving_through(None),
    patches.loading_through(None),
    *emerging.own_optimizer("own", None),
    *emerging._with_table(None, "emerging-optimizers", ""),
    on_demand.wgrad_extension(None),
    *on_demand.permuting_through(permute=None),
    on_demand.no_transition_when(None),
    on_demand.writing_through(None),
    on_demand.same_local_shards(),
    on_demand.with_group_overrides({"ours": None}),
    on_demand.delta_net_without_fla(),
    writer.with_writer(None),
    scripts.on_validation(None),
    scripts.with_choices({}),
    *scripts.with_tokenizers([], None),
    scripts.on_pretrain(None),
    scripts.with_arguments("", None),
    scripts.on_finish(None),
]


def probes_of(some_patches):
    return [
        pytest.param(name, probe, id=f"{name}:{probe.__name__}")
        for name in sorted({patch.name for patch in some_patches})
        for probe in probes.PROBES[name]
    ]


def global_state():
    modules = global_vars, num_microbatches_calculator, parallel_state, rerun_state_machine
    return {
        "megatron": {
            (module.__name__, name): id(value)
            for module in modules
            for name, value in vars(module).items()
            if name.startswith("_") and name.isupper() and value
        },
        "process group": dist.is_initialized(),
        "environment": {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"},
        "patches": live_patches(),
        "excepthook": sys.excepthook,
    }


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    training.destroy_global_state()  # An earlier test may have left some.
    before = global_state()
    with torch.random.fork_rng(devices=[]):
        yield
    assert global_state() == before


def test_every_patch_has_a_probe_and_every_probe_a_patch():
    probed = {name for name, found in probes.PROBES.items() if found}
    assert probed == {patch.name for patch in ALL_PATCHES}


@pytest.mark.parametrize(("name", "probe"), probes_of(ALL_PATCHES))
def test_upstream_still_needs_the_patch(name, probe):
    assert probe(), f"{name}: this is no longer so: {probe.__doc__}"


# The other patches only open a seam. What cures the fault is the argument that they get.
@pytest.mark.parametrize(
    ("name", "probe"), probes_of([*patches.PATCHES, *cpu.PATCHES, *assumed.PATCHES])
)
def test_the_patch_removes_the_fault_that_the_probe_sees(name, probe):
    with applied(patch for patch in ALL_PATCHES if patch.name == name):
        assert not probe()


@pytest.mark.parametrize(
    "probe",
    [
        probes.resumed_adam_shares_one_step,
        probes.run_config_can_be_set_only_once,
        probes.getters_read_the_private_globals,
        probes.start_time_outlives_a_run,
    ],
)
def test_upstream_still_needs_the_workaround(probe):
    assert probe(), f"This is no longer so: {probe.__doc__}"


def test_a_resumable_adam_has_a_step_for_each_parameter():
    assert not probes.resumed_adam_shares_one_step(prepare=make_adam_resumable)


def test_the_architecture_page_lists_every_patch():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    assert [patch.name for patch in ALL_PATCHES if f"`{patch.name}`" not in page] == []


def test_a_patch_that_cannot_be_applied_stops_the_run():
    patch = Patch("gone", "", "megatron.core.utils:no_such_function", returning(None))
    with pytest.raises(PatchError, match="gone"), patch.applied():
        pass


def test_only_megatron_sees_a_gpu_in_the_cpu_layer():
    with cpu.cpu_layer():
        from megatron.training import gpu_sniff_test as imported_late

        assert training.torch.zeros(1, device="cuda").device == torch.device("cpu")
        assert imported_late.torch.cuda.is_available() and not torch.cuda.is_available()
    assert imported_late.torch is torch


def test_adam_takes_its_step_from_a_fused_adams_checkpoint():
    adam = torch.optim.AdamW([torch.nn.Parameter(torch.ones(2))], fused=True)
    adam.register_load_state_dict_pre_hook(_adopt_saved_state)
    moments = {"exp_avg": torch.ones(2), "exp_avg_sq": torch.ones(2)}
    adam.load_state_dict({"state": {0: moments}, "param_groups": [{"params": [0], "step": 7}]})
    assert adam.param_groups[0]["fused"] and adam.state_dict()["state"][0]["step"] == 7
