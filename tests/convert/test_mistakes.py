import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_ext.cli import main
from megatron_ext.convert import keys, verification
from tests.convert.tiny_models import save_model, tensors_in


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def llama(tmp_path):
    return save_model("llama", tmp_path / "llama")


def test_all_config_values_without_a_counterpart_are_named(llama, refusal):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}
    edit_config(llama, hidden_act="relu", rope_parameters=rope, mlp_bias=True, made_by="me")
    message = refusal(["import-hf", llama, llama / "out"])
    assert all(word in message for word in ("hidden_act", "dynamic", "mlp_bias", "made_by"))


def test_a_harmless_key_can_be_waved_through(llama):
    edit_config(llama, made_by="me")
    main(["import-hf", str(llama), f"{llama}/out", "--ignore-config-keys", "made_by"])


def test_all_tensors_without_a_counterpart_are_named(llama, refusal):
    tensors = load_file(llama / "model.safetensors")
    del tensors["model.norm.weight"]
    tensors |= {"score.weight": torch.ones(2), "lm_head.weight": torch.ones(3, 32)}
    save_file(tensors, llama / "model.safetensors")
    message = refusal(["import-hf", llama, llama / "out"])
    assert all(name in message for name in ("model.norm.weight", "score.weight", "[3, 32]"))
    assert not (llama / "out").exists()


def test_pickles_and_damaged_files_are_refused(llama, refusal):
    weights = llama / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "cannot read" in refusal(["import-hf", llama, llama / "out"])
    weights.rename(llama / "pytorch_model.bin")
    assert "Pickled weights are not read" in refusal(["import-hf", llama, llama / "out"])


def test_no_folder_is_overwritten_or_left_half_written(llama, tmp_path, refusal):
    assert "never overwritten" in refusal(["import-hf", llama, llama])
    main(["import-hf", str(llama), f"{tmp_path}/in"])
    data = tmp_path / "in/release/__0_0.distcp"
    content = bytearray(data.read_bytes())
    content[:100] = bytes(100)
    data.write_bytes(content)
    assert "damaged" in refusal(f"export-hf {tmp_path}/in {tmp_path}/out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "llama"]


def test_verify_fails_on_other_logits(llama, tmp_path):
    main(["import-hf", str(llama), f"{tmp_path}/in"])
    edit_config(llama, rms_norm_eps=0.1)
    with pytest.raises(SystemExit, match="beyond --tolerance"):
        verification.verify(tmp_path / "in", llama, 1e-3)


def test_the_names_and_masks_of_the_first_gpt2_files_come_back(tmp_path):
    source = save_model("gpt2", tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    tensors = {name.removeprefix("transformer."): each for name, each in tensors.items()}
    tensors["h.0.attn.bias"] = torch.ones(1, 1, 64, 64).tril()
    save_file(tensors, source / "model.safetensors")
    main(["import-hf", str(source), f"{tmp_path}/in"])
    main(["export-hf", f"{tmp_path}/in", f"{tmp_path}/out"])
    assert tensors_in(tmp_path / "out") == tensors_in(source)


def test_both_names_of_the_norm_before_experts_are_one_key():
    fused = keys.key_template("decoder.layers.mlp.linear_fc1.layer_norm_weight")
    assert fused == keys.key_template("decoder.layers.pre_mlp_layernorm.weight")
