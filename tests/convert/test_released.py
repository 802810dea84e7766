"""Block-wise FP8, MXFP4 and multimodal files, against what transformers loads from them."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megatron_ext.cli import main
from megatron_ext.convert.released.reading import ReleasedReader
from megatron_ext.convert.verification import logit_difference
from tests.convert.tiny_models import CASES, save_model


def rewrite(folder, change_tensors=None, **keys):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | keys))
    if change_tensors:
        tensors = change_tensors(load_file(folder / "model.safetensors"))
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def in_fp8(tensors, block=(2, 2)):
    for name in [name for name in tensors if "_proj" in name and "eh_proj" not in name]:
        grid = [-(-size // step) for size, step in zip(tensors[name].shape, block, strict=True)]
        tensors[name] = (tensors[name] * 100).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.rand(grid) / 50
    return tensors


def in_mxfp4(tensors):
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 125, shape, dtype=torch.uint8)
    return tensors


def through_megatron(source):
    main(["import-hf", str(source), f"{source}-imported"])
    main(["export-hf", f"{source}-imported", f"{source}-exported"])
    return transformers.AutoModelForCausalLM.from_pretrained(f"{source}-exported").state_dict()


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


def test_fp8_in_blocks_gives_transformers_weights(tmp_path, capsys):
    source = save_model("deepseek-v3-mtp", tmp_path / "source", torch.bfloat16)
    section = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [2, 2]}
    rewrite(source, in_fp8, quantization_config=section | {"activation_scheme": "dynamic"})
    plain = transformers.FineGrainedFP8Config(weight_block_size=(2, 2), dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=plain)
    assert_same(through_megatron(source), theirs.state_dict())
    assert "in fp8 become bfloat16" in capsys.readouterr().err


def test_a_block_at_the_edge_may_be_smaller(tmp_path):
    """DeepSeek-V3 has a linear of 576 rows, in blocks of 128."""
    tensors = in_fp8({"a_proj.weight": torch.randn(5, 7)}, (3, 4))
    save_file(tensors, tmp_path / "model.safetensors")
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [3, 4]}}
    found = ReleasedReader(tmp_path, config)["a_proj.weight"]
    codes, scales = tensors.values()
    expected = [[codes[r, c].float() * scales[r // 3, c // 4] for c in range(7)] for r in range(5)]
    assert torch.equal(found, torch.tensor(expected))


def test_mxfp4_gives_transformers_weights(tmp_path, monkeypatch):
    monkeypatch.setitem(CASES["gpt-oss"][1], "intermediate_size", 64)
    source = save_model("gpt-oss", tmp_path / "source", torch.bfloat16)
    rewrite(source, in_mxfp4, quantization_config={"quant_method": "mxfp4"})
    plain = transformers.Mxfp4Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=plain)
    assert_same(through_megatron(source), theirs.state_dict())


def test_kimi_k2_is_a_deepseek_with_its_own_yarn(tmp_path):
    source = save_model("deepseek-v3-mtp", tmp_path / "source")
    rope = json.loads((source / "config.json").read_text())["rope_parameters"]
    rope |= {"beta_fast": 1.0, "beta_slow": 1.0, "original_max_position_embeddings": 2048}
    rewrite(source, model_type="kimi_k2", rope_parameters=rope)
    through_megatron(source)
    for folder in (source, tmp_path / "source-exported"):
        assert logit_difference(tmp_path / "source-imported", folder) < 1e-4


_VISION = {
    "gemma3": {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28},
    "qwen3_5_moe": {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
}


@pytest.mark.parametrize(("kind", "case"), [("gemma3", "gemma3"), ("qwen3_5_moe", "qwen3.5-moe")])
def test_the_text_model_comes_out_of_a_multimodal_one(kind, case, tmp_path, capsys):
    text = transformers.AutoConfig.from_pretrained(save_model(case, tmp_path / "text"))
    vision = _VISION[kind] | {"hidden_size": 8, "intermediate_size": 8}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text.to_dict(), vision_config=vision
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    # Qwen3.5 is released with its experts stacked, as transformers holds them, and with a depth.
    whole.save_pretrained(tmp_path / "whole", save_original_format=kind == "gemma3")
    if kind != "gemma3":
        rewrite(tmp_path / "whole", lambda tensors: tensors | {"mtp.fc.weight": torch.ones(2)})
    main(["import-hf", f"{tmp_path}/whole", f"{tmp_path}/imported", "--verify"])
    notes = capsys.readouterr().err
    assert "Only its text model" in notes and ("mtp.* is left out" in notes) == (kind != "gemma3")


@pytest.mark.parametrize(
    ("block", "words"), [(None, "only FP8 in blocks"), ([4, 4], "does not fit its weight")]
)
def test_scales_that_do_not_fit_are_refused(tmp_path, refusal, block, words):
    source = save_model("llama", tmp_path / "source")
    rewrite(source, in_fp8, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    assert words in refusal(f"import-hf {source} {tmp_path}/imported")
