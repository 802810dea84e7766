"""The router's losses keep their weight, whatever the prompts, the padding and the layout."""

import json

import numpy as np
import pytest
import torch
import transformers

from tests.convert.tiny_models import save_model, save_tokenizer
from tests.features.sft.test_sft import UNPADDED, write_rows
from tests.harness.matrix import CP, FULL_RECOMPUTE, PP, SP
from tests.harness.runs import train
from tests.harness.tuning import TUNING, tune

PAIRS = [("a long question?", "a"), ("q", "bb"), ("another one, longer still", "c"), ("qq", "dddd")]
ONE_STEP = "--train-iters 1 --clip-grad 0 --moe-z-loss-coeff 0.1"


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    (folder / "template").write_text(
        "{% for m in messages %}{{ m.content }}{{ '<eos>' if m.role != 'user' }}{% endfor %}"
    )
    path = write_rows(folder / "a.jsonl", [{"prompt": q, "response": a} for q, a in PAIRS])
    return f"--sft --data-path {path} --chat-template {folder}/template {ONE_STEP}"


def test_the_routers_gradient_is_that_of_transformers(pairs, tmp_path):
    source = save_model("qwen3-moe-mixed", tmp_path / "source")  # One of its layers has experts.
    config = json.loads((source / "config.json").read_text()) | {"router_aux_loss_coef": 0.5}
    (source / "config.json").write_text(json.dumps(config))
    tokenizer = save_tokenizer(source)
    tokenizer.pad_token = "<eos>"
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    batch = tokenizer([q + a for q, a in PAIRS], padding=True, return_tensors="pt")
    result = model(**batch, output_router_logits=True)
    losses = [  # The tokenizer puts a space before a text.
        torch.nn.functional.cross_entropy(
            logits[len(q) : len(q + a) + 1],
            torch.tensor(tokenizer.encode(a + "<eos>")[1:]),
            reduction="none",
        )
        for logits, (q, a) in zip(result.logits, PAIRS, strict=True)
    ]
    routed = result.router_logits[0][batch.attention_mask.flatten() == 1]
    z_loss = routed.logsumexp(dim=1).square().mean()
    (torch.cat(losses).mean() + 0.5 * result.aux_loss + 0.1 * z_loss).backward()
    expected = model.model.layers[0].mlp.gate.weight.grad.numpy()

    flags = f"--hf-model {source} {pairs} {UNPADDED}"
    saving = f"--save {tmp_path}/run --export-hf {tmp_path}/out"
    for layout in (f"--global-batch-size 2 {saving}", "--no-sft-packing --micro-batch-size 4"):
        record = train(flags, layout, base=TUNING.replace("--use-checkpoint-args", ""))
        ours = record.gradients["0.decoder.layers.0.mlp.router.weight"]
        assert np.abs(ours - expected).max() < 1e-4 * np.abs(expected).max()
    assert json.loads((tmp_path / "out/config.json").read_text())["router_aux_loss_coef"] == 0.5


def routers_gradients(base, *flags):
    gradients = tune(base, "--no-sft-packing --moe-aux-loss-coeff 0.5", *flags).gradients
    return [each for name, each in gradients.items() if "router" in name]


def assert_close(ours, expected):
    for pair in zip(ours, expected, strict=True):
        assert np.abs(pair[0] - pair[1]).max() < 1e-3 * np.abs(pair[1]).max()


@pytest.mark.parametrize(("size", "layout"), [(4, f"{PP} {SP} {FULL_RECOMPUTE}"), (2, CP)])
def test_each_micro_batch_keeps_its_own_weight_in_any_layout(size, layout, pairs, imported, ranks):
    base = imported("qwen3-moe")[1]
    by_rank = ranks.run(size, routers_gradients, base, pairs, layout)
    stages = by_rank[0] + by_rank[-1] if size == 4 else by_rank[0]
    assert_close(stages, routers_gradients(base, pairs))


def test_on_transformer_engine(pairs, imported, te_ranks):
    base = imported("qwen3-moe")[1]
    assert_close(te_ranks.run(1, routers_gradients, base, pairs)[0], routers_gradients(base, pairs))
