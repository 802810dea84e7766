import json

import pytest
import torch
import transformers

from megatron_ext.cli import main
from megatron_ext.convert.verification import logit_difference
from tests.convert.tiny_models import CASES, save_model, tensors_in


def their_logits(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model(torch.arange(64)[None]).logits


def round_trip(source, *export_flags):
    checkpoint, out = source.with_name("checkpoint"), source.with_name("out")
    main(["import-hf", str(source), str(checkpoint)])
    main(["export-hf", str(checkpoint), str(out), *export_flags])
    assert tensors_in(out) == tensors_in(source)
    return checkpoint, out


@pytest.mark.parametrize("case", CASES)
def test_a_family_keeps_its_bits_and_its_logits(case, tmp_path):
    source = save_model(case, tmp_path / "source")
    checkpoint, out = round_trip(source)
    assert json.loads((out / "config.json").read_text())["model_type"] == CASES[case][0]
    assert logit_difference(checkpoint, source) < 1e-4
    assert torch.equal(their_logits(out), their_logits(source))


def test_depths_with_tables_of_their_own_keep_them(tmp_path):
    source = save_model("deepseek-v3-mtp", tmp_path / "source", own_tables=True)
    assert logit_difference(*round_trip(source)) < 1e-4


def test_shards_and_bf16_survive(tmp_path):
    source = save_model("mixtral", tmp_path / "source", torch.bfloat16, max_shard_size="20KB")
    checkpoint, out = round_trip(source, "--max-shard-mb", "0.03")
    assert len(list(out.glob("*.safetensors"))) > 2
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    assert logit_difference(checkpoint, out) < 1e-4
