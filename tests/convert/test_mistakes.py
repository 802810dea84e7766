import codecs
import json

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from megatron_ext.checkpoints.folders import MANIFEST, corruption_reason, read_manifest
from megatron_ext.cli import main
from megatron_ext.convert import keys, verification
from megatron_ext.inference.options import PromptOptions
from megatron_ext.inference.prompts import read_prompts
from tests.convert.tiny_models import save_model, save_tokenizer, tensors_in


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def llama(tmp_path):
    return save_model("llama", tmp_path / "llama")


def test_all_config_values_without_a_counterpart_are_named(llama, refusal):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}
    edit_config(llama, hidden_act="relu", rope_parameters=rope, mlp_bias=True)
    edit_config(llama, attention_chunk_size=4)  # Llama's config lacks it, but its masks read it.
    message = refusal(["import-hf", llama, llama / "out"])
    assert all(word in message for word in ("hidden_act", "dynamic", "mlp_bias", "chunk_size"))


def test_a_key_that_transformers_never_reads_gets_a_note(llama, refusal, capsys):
    edit_config(llama, made_by="me")
    main(["import-hf", str(llama), f"{llama}/in"])
    assert "ignored, here as in transformers: made_by" in capsys.readouterr().err
    edit_config(llama, auto_map={"AutoModel": "own.Model"})  # Its own code may read any key.
    assert "made_by" in refusal(["import-hf", llama, llama / "out"])


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("num_experts_per_tok", 1, "a single expert"),
        ("num_experts_per_tok", 9, "there are 4 experts"),
        ("attention_dropout", float("nan"), "not a probability"),
    ],
)
def test_what_would_not_train_is_not_imported(key, value, expected, tmp_path, refusal):
    source = save_model("mixtral", tmp_path / "source")
    edit_config(source, **{key: value})
    assert expected in refusal(["import-hf", source, tmp_path / "in"])


@pytest.mark.parametrize(
    ("case", "key", "expected"),
    [("gpt2", "embd_pdrop", "embd_pdrop = 0.25"), ("deepseek-v2-lite", "rms_norm_eps", "epsilon")],
)
def test_values_that_are_followed_in_part_get_a_note(case, key, expected, tmp_path, capsys):
    source = save_model(case, tmp_path / "source")
    edit_config(source, **{key: 0.25})
    main(["import-hf", str(source), f"{tmp_path}/in"])
    assert expected in capsys.readouterr().err


def test_a_config_with_a_byte_order_mark_is_imported_and_verified(llama):
    save_tokenizer(llama)
    path = llama / "config.json"
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    main(["import-hf", str(llama), f"{llama}/in", "--verify"])


def test_a_smaller_tokenizer_does_not_cut_the_model_in_silence(llama, tmp_path, capsys):
    save_tokenizer(llama)
    main(["import-hf", str(llama), f"{tmp_path}/in"])
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    small = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="a")
    small.save_pretrained(tmp_path / "small")
    main(f"export-hf {tmp_path}/in {tmp_path}/out --tokenizer-model {tmp_path}/small".split())
    assert "only 4 of the embedding's 264 rows" in capsys.readouterr().err


def test_a_chat_with_half_a_surrogate_pair_is_refused(llama, tmp_path, refusal):
    save_tokenizer(llama)
    main(["import-hf", str(llama), f"{tmp_path}/in"])
    path = tmp_path / "chats.jsonl"
    path.write_text(json.dumps({"messages": [{"role": "user", "content": "\ud83d"}]}))
    message = refusal(f"generate --load {tmp_path}/in --prompts-file {path}")
    assert "line 1 is not valid Unicode" in message


def test_json_prompts_are_recognized_with_a_space_after_the_brace(tmp_path):
    (tmp_path / "prompts").write_text('{ "prompt": "one" }\n')
    (prompt,) = read_prompts(PromptOptions(prompts_file=f"{tmp_path}/prompts"))
    assert prompt.record == {"prompt": "one"}


def test_a_harmless_key_can_be_waved_through(llama):
    edit_config(llama, attention_chunk_size=4)
    main(["import-hf", str(llama), f"{llama}/out", "--ignore-config-keys", "attention_chunk_size"])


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


def test_an_import_lists_its_files_and_opens_without_the_list(llama, tmp_path):
    main(["import-hf", str(llama), str(tmp_path / "in")])
    release = tmp_path / "in" / "release"
    sizes = read_manifest(release).sizes
    (release / MANIFEST).unlink()
    assert sizes == {path.name: path.stat().st_size for path in release.iterdir()}
    assert verification.logit_difference(tmp_path / "in", llama) < 1e-4


def test_a_shard_that_was_cut_after_a_whole_tensor_is_noticed(llama, tmp_path):
    """Such a shard still ends as a zip archive does, so only the manifest can tell."""
    main(["import-hf", str(llama), str(tmp_path / "in")])
    release = tmp_path / "in" / "release"
    assert corruption_reason(release) is None

    shard = release / "__0_0.distcp"
    whole = shard.read_bytes()
    first_tensor = whole[: whole.index(b"PK\x05\x06") + 22]
    shard.write_bytes(first_tensor)
    assert (
        corruption_reason(release)
        == f"{shard.name} has {len(first_tensor):,} bytes, not {len(whole):,}"
    )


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


def test_a_revision_is_taken_from_the_hubs_cache_but_not_from_a_folder(
    tmp_path, monkeypatch, refusal
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--maker--model"
    (repository / "refs").mkdir(parents=True)
    snapshots = {}
    for branch, commit, case in (("main", "a" * 40, "llama"), ("older", "b" * 40, "gpt2")):
        (repository / "refs" / branch).write_text(commit)
        snapshots[branch] = save_model(case, repository / "snapshots" / commit)

    main(f"import-hf maker/model {tmp_path}/in --revision older".split())
    main(f"export-hf {tmp_path}/in {tmp_path}/out".split())
    assert tensors_in(tmp_path / "out") == tensors_in(snapshots["older"])
    assert "is a folder" in refusal(f"import-hf {snapshots['main']} {tmp_path}/b --revision older")
