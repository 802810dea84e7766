"""quantize, against transformers with compressed-tensors, and against each step's formula."""

import json

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.compressors import pack_to_int32
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Experts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from megatron_ext.convert.compressed.scheme import pack, unpack
from megatron_ext.features.quantization.calibration import Statistics
from megatron_ext.features.quantization.layerwise import LayerwiseModel
from tests.convert.tiny_models import tensors_in
from tests.features.quantization.tools import (
    gap,
    import_of,
    in_transformers,
    our_logits,
    quantize,
    reported,
    their_logits,
)
from tests.harness.corpora import VOCABULARY
from tests.harness.runs import LLAMA, TINY, attempt, train
from tests.harness.tuning import tune

SAMPLES = "--calibration-samples 6 --seq-length 32 --max-tokens 70"


@pytest.fixture(scope="module")
def calibrated(text):
    return f"--calibration-data {text} --text {text} {SAMPLES}"


@pytest.fixture(scope="module")
def static(imported, calibrated, tmp_path_factory):
    folder = tmp_path_factory.mktemp("static") / "model"
    quantize(imported("llama")[1], folder, "--scheme w8a8 --activation-scales static", calibrated)
    return folder


@pytest.fixture
def no_ties(monkeypatch):
    """A token's largest value is 127.5 steps. Which way it rounds would depend on the processor."""
    plain = torch.round
    monkeypatch.setattr(torch, "round", lambda values: plain(values * (1 - 1e-5)))
    monkeypatch.setattr(torch.Tensor, "round_", lambda values: torch.round(values))


@pytest.fixture
def experts_that_round(monkeypatch):
    """transformers' own leave their inputs as they are. These round each token's to FP8."""

    def rounded(values):
        scales = values.abs().amax(dim=-1, keepdim=True) / 448
        return (values / scales).to(torch.float8_e4m3fn).float() * scales

    def forward(self, hidden, chosen, weights):
        if not hasattr(self.config, "quantization_config"):
            return plain[type(self)](self, hidden, chosen, weights)
        fc1 = torch.einsum("th,tkfh->tkf", rounded(hidden), self.gate_up_proj[chosen])
        gate, up = fc1.chunk(2, dim=-1)
        inner = rounded(self.act_fn(gate) * up)
        return torch.einsum("tkf,tkhf,tk->th", inner, self.down_proj[chosen], weights)

    plain = {kind: kind.forward for kind in (Qwen3MoeExperts, DeepseekV3Experts)}
    for kind in plain:
        monkeypatch.setattr(kind, "forward", forward)


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        ("llama", "--scheme w8a8"),
        ("llama", "--scheme w8a16 --group-size 8"),
        ("llama3-tied", "--scheme w4a16 --group-size 16 --dtype bfloat16"),
        ("llama3-tied", "--scheme w8a8 --weight-scales tensor --activation-scales tensor"),
        ("llama-biases-linear", "--scheme fp8 --activation-scales static"),
        ("qwen3-yarn", "--scheme fp8 --linears qkv fc2 --skip-layers 1:fc2"),
        ("phi3-plain", "--scheme fp8"),
        ("qwen2-moe", "--scheme w8a16"),
        ("mixtral", "--scheme w4a16 --weight-scales channel"),
        ("qwen3-moe-mixed", "--scheme fp8"),
        ("deepseek-v3-mtp", "--scheme fp8"),
    ],
)
@pytest.mark.usefixtures("no_ties", "experts_that_round")
def test_transformers_computes_what_we_run_and_report(
    imported, calibrated, text, tmp_path, case, flags
):
    source, base = imported(case)
    report = quantize(base, tmp_path / "out", flags, calibrated)
    expected = their_logits(tmp_path / "out")
    again = import_of(tmp_path / "out")
    assert gap(our_logits(again), expected) < 1e-4
    loss = (expected - their_logits(source)).norm() / expected.norm()
    assert 1e-3 < loss < (0.5 if "w4" in flags else 0.2)

    scored = f"--text {text} --seq-length 32 --max-tokens 70"
    after = reported(f"evaluate --load {again} {scored}")["perplexity"]
    assert report["tokens"] == 70 and report["perplexity_after"] == pytest.approx(after, rel=1e-3)
    assert report["perplexity_before"] == pytest.approx(
        reported(f"evaluate --load {base} {scored}")["perplexity"], rel=1e-5
    )


@pytest.mark.parametrize("case", ["llama-biases-linear", "qwen3-moe-mixed", "deepseek-v2-groups"])
def test_smoothing_changes_the_weights_and_not_the_function(
    imported, calibrated, tmp_path, case, monkeypatch
):
    source, base = imported(case)
    never = "megatron_ext.features.quantization.quantizing.Quantizing._is_quantized"
    monkeypatch.setattr(never, lambda self, link: False)
    quantize(base, tmp_path / "out", "--scheme w8a16 --smoothing-alpha 0.8", calibrated)
    (tmp_path / "out/config.json").write_bytes((source / "config.json").read_bytes())
    assert (their_logits(tmp_path / "out") - their_logits(source)).abs().max() < 1e-4
    before, after = tensors_in(source), tensors_in(tmp_path / "out")
    readers = [name for name in before if name.endswith(("o_proj.weight", "down_proj.weight"))]
    assert sum(before[name] != after[name] for name in readers) >= 4


def inputs_in_transformers(source, text, module, windows=6):
    """The magnitudes of what goes into a module, `[tokens, channels]`."""
    ids = transformers.AutoTokenizer.from_pretrained(source).encode(text.read_text())
    model, seen = in_transformers(source), []
    model.get_submodule(module).register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    with torch.no_grad():
        model(torch.tensor(ids[: windows * 32]).view(windows, 32))
    return seen[0].abs().flatten(end_dim=1).numpy()


def test_a_static_scale_is_a_percentile_of_the_inputs(imported, calibrated, text, tmp_path):
    source, base = imported("llama")
    flags = "--scheme w8a8 --activation-scales static --no-smoothing --calibration-percentile 99"
    quantize(base, tmp_path / "out", flags, calibrated)
    name = "model.layers.1.mlp.down_proj"
    inputs = inputs_in_transformers(source, text, name)
    ranges = np.percentile(inputs, 99, axis=0, method="inverted_cdf")
    assert ranges.max() < inputs.max()
    stored = Statistics.load(tmp_path / "out").ranges["decoder.layers.1.mlp.linear_fc2"]
    assert stored.numpy() == pytest.approx(ranges, rel=1e-4)
    scale = load_file(tmp_path / "out/model.safetensors")[f"{name}.input_scale"]
    assert float(scale) == pytest.approx(ranges.max() / 127.5, rel=1e-4)


def test_smoothing_follows_its_formula(imported, calibrated, text, tmp_path):
    source, base = imported("llama")
    flags = "--scheme w8a8 --linears fc1 --smoothing-alpha 0.75"
    quantize(base, tmp_path / "out", flags, calibrated)
    before, after = (load_file(each / "model.safetensors") for each in (source, tmp_path / "out"))
    layer = "model.layers.1"
    inputs = inputs_in_transformers(source, text, f"{layer}.mlp.up_proj").max(axis=0)
    weights = torch.cat([before[f"{layer}.mlp.{name}_proj.weight"] for name in ("gate", "up")])
    factors = inputs**0.75 / weights.abs().amax(dim=0).numpy() ** 0.25
    norm = f"{layer}.post_attention_layernorm.weight"
    assert (before[norm] / after[norm]).numpy() == pytest.approx(factors, rel=1e-4)


def test_saved_statistics_stand_in_for_the_data(imported, static, tmp_path, refusal):
    flags = f"--scheme w8a8 --activation-scales static --calibration-statistics {static}"
    quantize(imported("llama")[1], tmp_path / "out", flags, "--max-shard-mb 0.02")
    assert tensors_in(tmp_path / "out") == tensors_in(static)
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 2
    other = f"quantize --load {imported('llama3-tied')[1]} --output {tmp_path}/other {flags}"
    assert "was measured on other weights" in refusal(other)


@pytest.mark.parametrize(
    ("flags", "shape", "dtype", "inputs"),
    [
        ("--scheme w8a8", (32, 1), torch.float32, "token"),
        ("--scheme w8a16 --group-size 8 --dtype bfloat16", (32, 6), torch.bfloat16, None),
        (
            "--scheme fp8 --weight-scales tensor --activation-scales tensor",
            (1,),
            torch.float32,
            "tensor",
        ),
    ],
)
def test_the_flags_choose_the_scales(imported, tmp_path, flags, shape, dtype, inputs):
    quantize(imported("llama")[1], tmp_path / "out", flags)
    scale = load_file(tmp_path / "out/model.safetensors")[
        "model.layers.0.mlp.down_proj.weight_scale"
    ]
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    activations = config["config_groups"]["group_0"]["input_activations"]
    assert (scale.shape, scale.dtype) == (shape, dtype)
    assert (activations and activations["strategy"]) == inputs


def test_what_is_left_out_stays_as_it_was(imported, tmp_path, capsys):
    source, base = imported("mixtral")
    flags = "--scheme w8a8 --linears out fc2 --skip-layers 0,1:OUT"
    report = quantize(base, tmp_path / "out", flags)
    before, after = tensors_in(source), tensors_in(tmp_path / "out")
    changed = {name for name in before if before[name] != after[name]}
    assert changed == {f"model.layers.1.block_sparse_moe.experts.{n}.w2.weight" for n in range(4)}
    assert list(report["errors"]) == ["1:fc2"]
    notes = capsys.readouterr().err
    assert "transformers will not load this" in notes and "both fc1 and fc2" in notes


def test_static_scales_on_experts_are_those_that_vllm_runs(imported, calibrated, tmp_path, capsys):
    for scheme, strategy in {"fp8": "tensor", "w8a8": "channel"}.items():
        flags = f"--scheme {scheme} --activation-scales static"
        quantize(imported("mixtral")[1], tmp_path / scheme, flags, calibrated)
        config = json.loads((tmp_path / scheme / "config.json").read_text())["quantization_config"]
        assert config["config_groups"]["group_0"]["weights"]["strategy"] == strategy
        assert ("vLLM" in capsys.readouterr().err) == (scheme == "w8a8")
        tensors = load_file(tmp_path / scheme / "model.safetensors")
        names = (f"model.layers.0.block_sparse_moe.experts.{n}.w2.input_scale" for n in range(4))
        assert len({float(tensors[name]) for name in names}) == 1


def test_a_family_adds_no_token_to_the_tokenizer(chat_model, text, tmp_path):
    own = f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {chat_model[0]}"
    base = TINY.replace(f"--tokenizer-type NullTokenizer --vocab-size {VOCABULARY}", own)
    train(LLAMA, f"--add-qkv-bias --mock-data --train-iters 1 --save {tmp_path}/run", base=base)
    quantize(tmp_path / "run", tmp_path / "qwen2", "--scheme fp8")
    assert reported(f"evaluate --hf-model {tmp_path}/qwen2 --text {text} --max-tokens 9")["loss"]


def test_the_report_names_the_linear_that_loses_most(imported, text, tmp_path):
    source, _ = imported("llama")
    model = in_transformers(source)
    with torch.no_grad():  # One channel is huge, and its weights make up for it.
        model.model.layers[1].mlp.up_proj.weight[3] *= 300
        model.model.layers[1].mlp.down_proj.weight[:, 3] /= 300
    model.save_pretrained(tmp_path / "spiky")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / "spiky" / name).write_bytes((source / name).read_bytes())
    base = import_of(tmp_path / "spiky")
    flags = f"--scheme w8a8 --calibration-data {text} {SAMPLES}"
    rough = quantize(base, tmp_path / "rough", flags, "--no-smoothing")["errors"]
    assert next(iter(rough)) == "1:fc2" and rough["1:fc2"] > 0.2
    assert quantize(base, tmp_path / "smooth", flags)["errors"]["1:fc2"] < 0.02


def test_only_the_layer_at_work_has_weights(imported, calibrated, tmp_path, monkeypatch):
    holders, advance = [], LayerwiseModel.advance

    def noting(model, layer, weights, windows):
        def note(*_):
            held = (name for name, each in model.gpt.named_parameters() if not each.is_meta)
            holders.append({name[: len("decoder.layers.0")] for name in held})

        with layer.register_forward_pre_hook(note):
            advance(model, layer, weights, windows)

    monkeypatch.setattr(LayerwiseModel, "advance", noting)
    quantize(imported("llama")[1], tmp_path / "out", "--scheme fp8", calibrated)
    assert {tuple(each) for each in holders} == {("decoder.layers.0",), ("decoder.layers.1",)}


def split_logits(checkpoint, *flags):
    return our_logits(checkpoint, *flags).numpy()


def test_a_split_model_and_a_te_node_round_alike(imported, calibrated, tmp_path, ranks, te_ranks):
    _, base = imported("qwen3-moe-mixed")
    te_ranks.run(1, quantize, base, tmp_path / "out", "--scheme fp8", calibrated)
    again = import_of(tmp_path / "out")
    expected = our_logits(again)
    for layout in ("--tensor-model-parallel-size=2", "--expert-model-parallel-size=2"):
        assert gap(ranks.run(2, split_logits, again, layout)[0], expected) < 1e-4
    assert gap(te_ranks.run(1, split_logits, again)[0], expected) < 1e-4


def test_generate_rounds_as_transformers_does(static):
    found = reported(f"generate --hf-model {static} --prompt the --max-new-tokens 12")
    ids = transformers.AutoTokenizer.from_pretrained(static)("the", return_tensors="pt").input_ids
    expected = in_transformers(static).generate(ids, max_new_tokens=12)[0, ids.shape[1] :]
    assert found["candidates"][0]["tokens"] == expected.tolist()


@given(st.sampled_from([4, 8]), st.integers(1, 20), st.integers(0, 99))
def test_integers_are_packed_as_the_formats_package_packs_them(bits, columns, seed):
    half, seeded = 2 ** (bits - 1), torch.Generator().manual_seed(seed)
    codes = torch.randint(-half, half, (3, columns), generator=seeded, dtype=torch.int8)
    assert torch.equal(pack(codes, bits), pack_to_int32(codes, bits))
    assert torch.equal(unpack(pack(codes, bits), bits, columns), codes)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "missing --scheme"),
        ("--scheme w4a16 --activation-scales token", "quantizes no activations"),
        ("--scheme w4a16", "groups of 32 do not fit"),
        ("--scheme w4a16 --group-size 8 --weight-scales tensor", "needs --weight-scales group"),
        ("--scheme fp8 --activation-scales static", "need --calibration-data"),
        ("--scheme fp8 --skip-layers 2", "layers are 0 to 1"),
        ("--scheme fp8 --skip-layers 1:mlp", "as in 11:fc2"),
        ("--scheme fp8 --skip-layers 0 1", "nothing to quantize"),
        ("--scheme fp8 --smoothing-alpha 0.7", "--smoothing-alpha needs"),
        ("--scheme fp8 --calibration-percentile 99.9", "needs --calibration-data"),
        ("--scheme fp8 --calibration-data gone.txt", "gone.txt"),
        ("--scheme fp8 --calibration-statistics gone", "has no calibration/ranges"),
    ],
)
def test_a_wrong_command_writes_nothing(imported, tmp_path, refusal, flags, words):
    assert words in refusal(f"quantize --load {imported('llama')[1]} --output {tmp_path}/a {flags}")
    assert not list(tmp_path.iterdir())


def test_a_model_that_cannot_be_quantized_or_trained_is_refused(
    imported, static, text, tmp_path, refusal
):
    command = f"quantize --scheme fp8 --output {tmp_path}/out"
    assert "Conv1D" in refusal(f"{command} --load {imported('gpt2')[1]}")
    assert "--norm-placement" in refusal(f"{command} --load {imported('olmo2')[1]}")
    assert "layers of gpt_oss" in refusal(f"{command} --load {imported('gpt-oss')[1]}")
    assert "quantized already" in refusal(f"{command} --hf-model {static}")
    assert "evaluated but not trained" in attempt(tune, import_of(static), f"--data-path {text}")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"symmetric": true', '"symmetric": false', "zero points"),
        ('"compressed-tensors"', '"awq"', "quant_method = 'awq'"),
        ('"channel"', '"block"', "strategy = 'block'"),
        ('"num_bits"', '"bits"', "malformed"),
    ],
)
def test_another_quantization_is_refused_by_name(static, tmp_path, refusal, old, new, words):
    config = json.dumps(json.loads((static / "config.json").read_text()))
    (tmp_path / "config.json").write_text(config.replace(old, new))
    (tmp_path / "model.safetensors").symlink_to(static / "model.safetensors")
    assert words in refusal(f"import-hf {tmp_path} {tmp_path}/imported")
