"""The one table of the flags that define a model."""

import dataclasses
import re
from pathlib import Path

import pytest
import yaml
from megatron.core.transformer import MLATransformerConfig
from megatron.training.config.instantiate_utils import instantiate
from megatron.training.models.gpt import GPTModelConfig

from megatron_ext.arguments.parser import build_parser
from megatron_ext.checkpoints.architecture import roles
from tests.harness.checking import judged
from tests.harness.runs import LLAMA, TINY, train

# The groups in which upstream declares a model's flags by hand.
GROUPS = (
    "network size",
    "wide residual",
    "moe",
    "mla",
    "experimental_attention_variant",
    "heterogeneous architecture",
)


def upstreams_model_fields():
    groups = {group.title: group._group_actions for group in build_parser()._action_groups}
    fields = [*dataclasses.fields(MLATransformerConfig), *dataclasses.fields(GPTModelConfig)]
    return {each.name for each in fields} | {each.dest for name in GROUPS for each in groups[name]}


def test_each_of_upstreams_model_fields_is_classified():
    listed = Path(__file__).with_name("not_the_model.txt").read_text()
    others = set(re.sub("#.*", "", listed).split())
    new = upstreams_model_fields() - others - roles().keys()
    assert not new, f"add each to MODEL_FLAGS, or to not_the_model.txt: {sorted(new)}"
    assert not others & roles().keys()
    known = upstreams_model_fields() | {action.dest for action in build_parser()._actions}
    assert (others | roles().keys()) - known == set()


UNUSUAL = {
    "attn_logit_softcapping": "--attn-logit-softcapping 30.0",
    "window_attn_skip_freq": "--window-attn-skip-freq 2",
    "yarn_beta_fast": "--yarn-beta-fast 16.0",
    "mup_attn_scale_power": "--mup-attn-scale-power 0.5",
    "activation_func_tanh_clamp_scale": "--activation-func-tanh-clamp-scale 5.0",
}
MODEL = f"""
    {LLAMA} --window-size 5,0 --position-embedding-type yarn --rotary-scaling-factor 2 --use-mup
    --mup-base-hidden-size 16 --no-bias-swiglu-fusion
"""


@pytest.fixture(scope="module")
def saved(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unusual")
    train(MODEL, *UNUSUAL.values(), f"--data-path {corpus} --save {folder} --train-iters 1")
    return folder


def fine_tuning(saved, flags):
    return judged(f"{flags} --mock-data --device cpu --load {saved} --finetune", base=TINY)


@pytest.mark.parametrize("dropped", [None, *UNUSUAL])
def test_a_flag_that_changes_the_function_is_noted_if_dropped(dropped, saved):
    kept = " ".join(flag for dest, flag in UNUSUAL.items() if dest != dropped)
    findings = fine_tuning(saved, f"{MODEL} {kept}")
    noted = re.findall(r"(\w+) \(--", " ".join(n for n in findings.notices if "differs" in n))
    assert findings.errors == [] and noted == ([dropped] if dropped else [])


def test_what_is_compared_is_also_restored(saved):
    findings = fine_tuning(saved, "--use-checkpoint-args --no-bias-swiglu-fusion")
    assert findings.errors == [] and not any("differs" in note for note in findings.notices)
    for flag, value in map(str.split, UNUSUAL.values()):
        assert findings.values[flag]["source"] == "checkpoint", (flag, value)


def test_megatron_reads_the_run_config_of_our_kernels(saved):
    stored = yaml.safe_load((saved / "iter_0000001/run_config.yaml").read_text())["model"]
    model = instantiate(stored)
    assert type(model) is GPTModelConfig and model.transformer.attn_logit_softcapping == 30
    assert model.extra_checkpoint_metadata["megatron_ext"]["kernels"]["fused_attention"]


@pytest.mark.slow
def test_every_command_takes_a_steps_folder(saved, corpus):
    flags = f"{MODEL} {' '.join(UNUSUAL.values())} --data-path {corpus} --finetune --train-iters 1"
    by_run, by_step = (train(flags, f"--load {path}") for path in (saved, saved / "iter_0000001"))
    assert by_step.losses == by_run.losses != train(flags.replace("--finetune", "")).losses


def test_a_named_step_is_the_one_that_is_loaded(saved):
    flags = f"{MODEL} {' '.join(UNUSUAL.values())} --use-checkpoint-args"
    assert fine_tuning(saved / "iter_1", flags).errors == []
    later = "--non-persistent-ckpt-type global --non-persistent-save-interval 1"
    assert "would load a later one" in fine_tuning(saved / "iter_1", f"{flags} {later}").errors[0]


def test_a_run_config_does_not_pass_adapters_off_as_a_plain_gpt(saved, corpus, tmp_path):
    start = f"--pretrained-checkpoint {saved} --use-checkpoint-args --no-bias-swiglu-fusion"
    train(start, f"--lora-rank 2 --data-path {corpus} --save {tmp_path} --train-iters 1")
    stored = yaml.safe_load((tmp_path / "iter_0000001/run_config.yaml").read_text())["model"]
    assert stored["_target_"].startswith("megatron_ext.")


def test_upcycling_is_refused_since_upstreams_builder_makes_no_dense_model(saved):
    errors = fine_tuning(saved, f"{MODEL} --num-experts 2 --moe-use-upcycling --save x").errors
    assert "only with a script's model provider" in errors[0]
