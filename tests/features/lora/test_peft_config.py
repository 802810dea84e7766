"""Every key of a PEFT adapter's config is honoured, or named."""

import dataclasses
import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_ext.features.lora import peft_config
from megatron_ext.features.lora.adapters import Adapter
from megatron_ext.preflight.check import check
from tests.features.lora.test_lora import TOKENS, Witness, load
from tests.harness.tuning import TUNING, tune


def save_adapter(source, folder, edits=None, **settings):
    config = peft.LoraConfig(r=2, init_lora_weights=False, **settings)
    model = peft.get_peft_model(load(source), config)
    model.save_pretrained(folder)
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | (edits or {})))
    return model.eval()


def test_each_of_pefts_keys_has_been_considered():
    known = f"{peft_config._READ} {peft_config._WITHOUT_EFFECT} {peft_config._UNSUPPORTED}"
    theirs = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    assert theirs - set(known.split()) == {"velora_config"}  # It only saves memory.


def test_what_differs_from_peft_is_named(imported, corpus, tmp_path, capsys):
    source, base = imported("llama")
    theirs = save_adapter(
        source,
        tmp_path,
        {"novelty": 3, "task_type": "SEQ_CLS", "revision": "v2"},
        target_modules=["q_proj", "up_proj", "w9"],
        layers_to_transform=[1],
        lora_dropout=0.25,
        bias="all",
        rank_pattern={"up_proj": 1},
        alpha_pattern={"up_proj": 4},
    )
    flags = f"--data-path {corpus} --lora-load {tmp_path} --train-iters 1 --save {tmp_path}/run"
    tune(base, flags, callbacks=[ours := Witness()])
    assert (theirs(TOKENS).logits - ours.first_logits).abs().max() < 1e-4
    assert {each.dropout for each in ours.gpt.modules() if isinstance(each, Adapter)} == {0.25}
    printed = "".join(capsys.readouterr())
    named = "novelty task_type v2 w9 layers_to_transform lora_dropout biases rank_pattern"
    assert [word for word in named.split() if word not in printed] == []

    again = f"{flags} --train-iters 2 --load {tmp_path}/run --override-opt_param-scheduler"
    tune(base, again, callbacks=[resumed := Witness()])
    assert resumed.first_logits.equal(ours.last_logits)
    assert {each.dropout for each in resumed.gpt.modules() if isinstance(each, Adapter)} == {0.25}


@pytest.mark.parametrize("form", ["one rank for both halves", "a module for each expert"])
def test_other_forms_of_adapters_on_experts(form, imported, corpus, tmp_path):
    source, base = imported("mixtral")
    if form == "one rank for both halves":
        save_adapter(source, tmp_path, target_modules=[], target_parameters=["gate_up_proj"])
    else:  # As PEFT wrote them before transformers 5.
        tensors = {}
        for layer in range(2):
            for expert in range(4):
                for name, (rows, columns) in {"1": (48, 32), "3": (48, 32), "2": (32, 48)}.items():
                    module = f"model.layers.{layer}.block_sparse_moe.experts.{expert}.w{name}"
                    tensors[f"base_model.model.{module}.lora_A.weight"] = (
                        torch.randn(2, columns) / 9
                    )
                    tensors[f"base_model.model.{module}.lora_B.weight"] = torch.randn(rows, 2) / 9
        save_file(tensors, tmp_path / "adapter_model.safetensors")
        peft.LoraConfig(r=2, target_modules=["w1", "w2", "w3"]).save_pretrained(tmp_path)
    theirs = peft.PeftModel.from_pretrained(load(source), tmp_path)(TOKENS).logits
    flags = f"--data-path {corpus} --lora-load {tmp_path} --train-iters 1"
    tune(base, flags, callbacks=[ours := Witness()])
    assert (theirs - ours.first_logits).abs().max() < 1e-4
    assert (theirs - load(source)(TOKENS).logits).abs().max() > 0.1


@pytest.mark.parametrize(
    ("case", "settings", "edits", "expected"),
    [
        ("llama", {"use_dora": True}, {}, "use_dora"),
        ("llama", {}, {"init_lora_weights": "lora_ga"}, "init_lora_weights"),
        ("llama", {}, {"lora_dropout": 1.5}, "out of range"),
        ("llama", {}, {"r": 1}, "unlike its tensors"),
        ("llama", {}, {"exclude_modules": ["v_proj"]}, "its exclude_modules leaves out"),
        ("llama", {"alpha_pattern": {"q_proj": 3}}, {}, "one scale"),
        ("llama", {"rank_pattern": {"q_proj": 4}, "alpha_pattern": {"q_proj": 16}}, {}, "can have"),
        ("llama", {"modules_to_save": ["norm"]}, {}, "only the embedding and head"),
        ("llama", {"modules_to_save": ["lm_head"]}, {"modules_to_save": None}, "frozen weight"),
        ("llama", {"target_modules": ["lm_head"]}, {}, "lm_head"),
        ("llama3-tied", {"modules_to_save": ["lm_head"]}, {}, "ensure_weight_tying"),
        ("gpt2", {"bias": "all"}, {}, "biases stay frozen"),
        ("mixtral", {"target_modules": "all-linear"}, {}, "a router"),
    ],
)
def test_what_cannot_be_honoured_is_refused(case, settings, edits, expected, imported, tmp_path):
    source, base = imported(case)
    save_adapter(source, tmp_path, edits, **settings)
    flags = f"{TUNING} --mock-data --pretrained-checkpoint {base} --lora-load {tmp_path}"
    assert expected in " ".join(check(flags.split()).errors)


def test_a_tensor_that_the_model_has_no_place_for(imported, tmp_path):
    source, base = imported("llama")
    save_adapter(source, tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    save_file({k.replace(".1.", ".2."): v.clone() for k, v in load_file(path).items()}, path)
    flags = f"{TUNING} --mock-data --pretrained-checkpoint {base} --lora-load {tmp_path}"
    assert "layers.2.self_attn.q_proj does not fit" in " ".join(check(flags.split()).errors)
