import json
import shlex

import pytest
import torch
import transformers
import yaml
from torch.distributed.checkpoint import FileSystemReader

from megatron_ext.cli import main
from megatron_ext.preflight.planning import vocabulary
from megatron_ext.preflight.planning.plan import plan
from megatron_ext.preflight.planning.text import plan_lines
from scripts.checks.planned_memory import BASE, CASES, measure
from tests.harness.checking import judged
from tests.harness.processes import ROOT
from tests.harness.runs import DEEPSEEK, TINY, train

_SEVEN = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
_QWEN = {"hidden_size": 3584, "intermediate_size": 18944, "num_key_value_heads": 4}
# From the makers' config.json files. The rest is transformers' default for each family.
ARCHITECTURES = {
    "gpt2-small": ("gpt2", {"vocab_size": 50257}),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "glm-4.5-air": ("glm4_moe", {"head_dim": 128, "attention_bias": True}),
    "qwen3-8b": ("qwen3", _SEVEN | {"intermediate_size": 12288, "num_hidden_layers": 36}),
    "qwen3-next-80b-a3b": ("qwen3_next", {}),
    "llama2-7b": ("llama", {"vocab_size": 32000}),
    "llama3-8b": ("llama", _SEVEN | {"vocab_size": 128256}),
    "mixtral-8x7b": ("mixtral", _SEVEN | {"vocab_size": 32000}),
    "qwen2.5-7b": (
        "qwen2",
        _QWEN | {"vocab_size": 152064, "num_hidden_layers": 28, "num_attention_heads": 28},
    ),
}


def planned(flags):
    return plan(shlex.split(flags))[0]


@pytest.fixture
def no_tokenizer(monkeypatch):
    monkeypatch.setattr(vocabulary, "build_tokenizer", None)


@pytest.mark.usefixtures("no_tokenizer")
@pytest.mark.parametrize("recipe", ARCHITECTURES)
def test_the_count_is_transformers(recipe):
    family, sizes = ARCHITECTURES[recipe]
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(family, **sizes)
        theirs = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    found = planned(f"--config {recipe}")
    assert found["parameters"] - found["padding_parameters"] == theirs
    published = {"gpt-oss-20b": 20.9, "glm-4.5-air": 106, "qwen3-8b": 8.2, "qwen3-next-80b-a3b": 80}
    assert theirs / 1e9 == pytest.approx(published.get(recipe, theirs / 1e9), rel=0.01)
    if family == "mixtral":
        assert round(found["active_parameters"] / 1e9, 1) == 12.9


def test_the_stages_hold_what_a_run_builds(ranks):
    flags = f"{DEEPSEEK} --mock-data --train-iters 1 --pipeline-model-parallel-size 2"
    built = [sum(w.nbytes for w in each.weights.values()) for each in ranks.run(2, train, flags)]
    stages = planned(f"{TINY} {flags} --device cpu")["memory"]["torch"]["stages"]
    assert [stage["weights"] for stage in stages] == built


@pytest.mark.parametrize("case", ["Llama", "MoE"])
@pytest.mark.slow
def test_the_plan_is_near_the_allocations(case):
    words = f"{BASE} {CASES[case][1]} --no-compile".split()
    assert plan(words)[0]["memory"]["torch"]["peak"] == pytest.approx(measure(words), rel=0.05)


def test_a_found_layout_passes_the_check_and_fits_as_it_says(capsys):
    job = "--config llama3-8b --vocab-size 128256 --world-size 16"
    main(f"plan {job} --gpu-memory-gb 24 --search --search-results 2 --json".split())
    found = json.loads(capsys.readouterr().out)
    first, second = found["layouts"]
    assert not found["memory"]["transformer_engine"]["fits"]
    assert first["seconds_per_step"] <= second["seconds_per_step"]
    assert judged(f"{job} {first['flags']} --mock-data", base="--skip-files").errors == []
    peak = planned(f"{job} {first['flags']}")["memory"]["transformer_engine"]["peak"]
    # Tensor parallelism pads the vocabulary a little more.
    assert peak == pytest.approx(first["peak"], rel=1e-3) and peak <= found["usable_bytes"]


def test_the_text_and_a_mistake(capsys, refusal):
    main(["plan", "--config", "tiny"])
    assert "torch kernels: fits" in capsys.readouterr().out
    assert "must be above 0" in refusal("plan --config tiny --gpu-memory-gb 0")


def test_a_schedule_in_samples_needs_no_length():
    flags = "--num-layers 1 --hidden-size 8 --num-attention-heads 2 --seq-length 8 --vocab-size 8"
    assert planned(f"{flags} --max-position-embeddings 8 --micro-batch-size 1 --lr-decay-samples 9")


def test_a_recipes_vocabulary_is_not_taken_for_another_tokenizers(refusal, tmp_path):
    other = f"--tokenizer-type SentencePieceTokenizer --tokenizer-model {tmp_path}/missing.model"
    assert "--vocab-size plans without" in refusal(f"plan --config tiny {other}")
    assert planned(f"--config tiny {other} --vocab-size 1024")["vocabulary_rows"] == 1024


@pytest.mark.parametrize(("gpus_per_node", "bytes_per_second"), [(2, 5000), (1, 2000)])
def test_gradients_travel_at_the_speed_of_their_link(gpus_per_node, bytes_per_second, capsys):
    """With one layer and one head, two GPUs are two replicas. Their arithmetic takes no time."""
    flags = f"""
        --num-layers 1 --hidden-size 8 --num-attention-heads 1 --seq-length 8 --vocab-size 8
        --max-position-embeddings 8 --micro-batch-size 1 --world-size 2 --bf16 --search
        --search-results 1 --gpus-per-node {gpus_per_node} --node-bandwidth-gb 5e-6
        --network-bandwidth-gb 2e-6
    """
    main(["plan", "--json", *flags.split()])
    found = json.loads(capsys.readouterr().out)
    # Each replica sends half of the fp32 gradients and half of the bf16 weights.
    expected = found["parameters"] / 2 * (4 + 2) / bytes_per_second
    assert found["layouts"][0]["seconds_per_step"] == pytest.approx(expected, rel=1e-3)


def test_no_recipe_needs_its_tokenizer():
    for path in (ROOT / "megatron_ext/recipes").glob("*.yaml"):
        recipe = yaml.safe_load(path.read_text())
        if name := recipe.get("data", {}).get("tokenizer_model"):
            assert name in vocabulary._TOKENS_ON_THE_HUB or "padded_vocab_size" in recipe["model"]


@pytest.mark.parametrize("flags", ["", "--bf16 --use-distributed-optimizer", "--no-save-optim"])
def test_the_checkpoints_size_is_that_of_the_saved_tensors(flags, tmp_path):
    flags += " --mock-data --train-iters 1 --num-layers 1 --eval-iters 0 --num-workers 0"
    train(flags, f"--save {tmp_path} --save-interval 1")
    entries = FileSystemReader(tmp_path / "iter_0000001").read_metadata().state_dict_metadata
    tensors = [each for each in entries.values() if hasattr(each, "size")]
    saved = sum(each.size.numel() * each.properties.dtype.itemsize for each in tensors)
    found = planned(f"{TINY} {flags} --device cpu")["checkpoint_bytes"]["total"]
    assert found == pytest.approx(saved, rel=0.02)  # The distributed optimizer pads its buffer.


def test_fp8_changes_the_linears_weights_inputs_and_time():
    flags = "--config tiny --bf16 --use-distributed-optimizer --ffn-hidden-size 96"
    config = transformers.LlamaConfig(hidden_size=64, intermediate_size=96, num_attention_heads=4)
    layer = transformers.models.llama.modeling_llama.LlamaDecoderLayer(config, 0)
    linears = sum(each.numel() for each in layer.parameters() if each.dim() == 2)
    plain = planned(flags)

    def added(more):
        found = planned(f"{flags} --fp8-format hybrid {more}")
        assert found["memory"]["torch"] == plain["memory"]["torch"]
        assert found["time"]["gpu_hours"] < plain["time"]["gpu_hours"]
        ours, base = (each["memory"]["transformer_engine"]["stages"][0] for each in (found, plain))
        return ours["weights"] - base["weights"], ours["activations"] - base["activations"]

    # Two layers, and 256 tokens. The inputs of qkv, fc1 and fc2 lose a byte; proj's gains one.
    assert added("") == (2 * 2 * linears, 2 * 256 * (64 - 64 - 64 - 96))
    one_layer = "--first-last-layers-bf16 --num-layers-at-end-in-bf16 0"
    assert added(f"--fp8-param-gather --fp8-recipe tensorwise {one_layer}") == (0, -256 * 224)


def test_gpu_hours_are_the_steps_of_all_gpus():
    found = planned("--config tiny --world-size 2 --train-iters 7200")
    assert found["total_tokens"] == 7200 * 16 * 64
    assert found["time"]["gpu_hours"] == pytest.approx(2 * 2 * found["time"]["seconds_per_step"])
    endless = planned(TINY.replace("--train-iters 5", ""))
    assert endless["time"]["gpu_hours"] is None and "a billion tokens" in str(
        list(plan_lines(endless))
    )


def test_the_search_starts_from_an_invalid_layout_too(refusal):
    job = "--config tiny --world-size 4"
    wrong = f"{job} --tensor-model-parallel-size 3 --micro-batch-size 5"
    assert "--search finds others" in refusal(f"plan {wrong}")
    found = planned(f"{wrong} --search --search-results 1")
    (best,) = found["layouts"]
    assert judged(f"{wrong} {best['flags']}", base="--skip-files").errors == []
    valid = planned(f"{job} --search --search-results 1")["layouts"][0]
    assert (best["peak"], best["gpu_hours"]) == (valid["peak"], valid["gpu_hours"])
    assert "own layout is invalid" in str(list(plan_lines(found)))
    for other in ("--num-attention-heads 5", "--tpyo"):
        assert other in refusal(f"plan {wrong} --search {other}")
