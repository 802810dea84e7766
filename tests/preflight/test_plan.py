import json
import shlex

import pytest
import torch
import transformers

from megatron_ext.cli import main
from megatron_ext.preflight.planning.plan import plan
from scripts.checks.planned_memory import BASE, CASES, measure
from tests.harness.checking import judged
from tests.harness.runs import DEEPSEEK, TINY, train

_SEVEN = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
_QWEN = {"hidden_size": 3584, "intermediate_size": 18944, "num_key_value_heads": 4}
# From the makers' config.json files. The rest is transformers' default for each family.
ARCHITECTURES = {
    "gpt2-small": ("gpt2", {"vocab_size": 50257}),
    "llama3-8b": ("llama", _SEVEN | {"vocab_size": 128256}),
    "mixtral-8x7b": ("mixtral", _SEVEN | {"vocab_size": 32000}),
    "qwen2.5-7b": (
        "qwen2",
        _QWEN | {"vocab_size": 152064, "num_hidden_layers": 28, "num_attention_heads": 28},
    ),
}


def planned(flags):
    return plan(shlex.split(flags))[0]


@pytest.mark.parametrize("recipe", ARCHITECTURES)
def test_the_count_is_transformers(recipe):
    family, sizes = ARCHITECTURES[recipe]
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(family, **sizes)
        theirs = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    found = planned(f"--config {recipe} --vocab-size {sizes['vocab_size']}")
    assert found["parameters"] - found["padding_parameters"] == theirs
    if family == "mixtral":
        assert round(found["active_parameters"] / 1e9, 1) == 12.9


def test_the_stages_hold_what_a_run_builds(ranks):
    flags = f"{DEEPSEEK} --mock-data --train-iters 1 --pipeline-model-parallel-size 2"
    built = [sum(w.nbytes for w in each.weights.values()) for each in ranks.run(2, train, flags)]
    stages = planned(f"{TINY} {flags} --device cpu")["memory"]["torch"]["stages"]
    assert [stage["weights"] for stage in stages] == built


@pytest.mark.parametrize("case", ["Llama", "MoE"])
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
