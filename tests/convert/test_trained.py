"""Conversion and training together. The reference is always transformers' loss."""

import json
import shutil

import pytest
import torch
import transformers

from megatron_ext.cli import main
from megatron_ext.convert.verification import logit_difference
from tests.convert.tiny_models import save_model, save_tokenizer, tensors_in
from tests.harness.runs import DEEPSEEK, GPT2, LLAMA, TINY, train

TOKENS = torch.randint(200, (33,), generator=torch.Generator().manual_seed(0))
FINETUNE = """
    --use-checkpoint-args --finetune --seq-length 32 --micro-batch-size 2 --global-batch-size 4
    --train-iters 1 --eval-iters 0 --lr 1e-3 --no-compile
"""
ONE_STEP = "--train-iters 1 --save-interval 1 --eval-iters 1"


class OneSample(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, _):
        return {
            "tokens": TOKENS[:-1],
            "labels": TOKENS[1:],
            "loss_mask": torch.ones(32),
            "position_ids": torch.arange(32),
        }


def run(flags, base):
    with torch.compiler.set_stance("force_eager"):
        return train(flags, base=base, dataset_provider=lambda *_, **__: [OneSample()] * 3)


def their_loss(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    logits = model(TOKENS[None, :-1]).logits[0]
    return torch.nn.functional.cross_entropy(logits, TOKENS[1:]).item()


@pytest.mark.parametrize(
    "flags",
    [
        f"{LLAMA} --tensor-model-parallel-size 2 --use-distributed-optimizer",
        f"{GPT2} --pipeline-model-parallel-size 2",
        f"{LLAMA} --num-experts 4 --expert-model-parallel-size 2 --transformer-impl local",
        f"{DEEPSEEK} --norm-epsilon 1e-6 --rotary-base 50 --tensor-model-parallel-size 2 "
        "--sequence-parallel",
    ],
    ids=["llama-tp", "gpt2-pp", "mixtral-ep-local", "deepseek-mtp-tp"],
)
def test_a_model_trained_on_two_ranks_has_the_same_loss_there(flags, ranks, tmp_path):
    records = ranks.run(2, run, f"{flags} {ONE_STEP} --save {tmp_path}/run", TINY)
    main(["export-hf", f"{tmp_path}/run", f"{tmp_path}/out"])
    assert their_loss(tmp_path / "out") == pytest.approx(records[-1].validation_losses[0], abs=1e-5)
    if "nextn" in flags:
        assert "model.layers.5.eh_proj.weight" in tensors_in(tmp_path / "out")


@pytest.mark.parametrize(
    ("case", "layouts"),
    [
        ("gpt2", ["--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"]),
        ("mixtral", ["--expert-model-parallel-size 2 --transformer-impl local"]),
        ("deepseek-v3-mtp", ["--tensor-model-parallel-size 2 --sequence-parallel"]),
    ],
)
def test_an_import_trains_in_any_layout(case, layouts, ranks, tmp_path):
    source = save_model(case, tmp_path / "source")
    main(["import-hf", str(source), f"{tmp_path}/in"])
    alone = run(f"--load {tmp_path}/in", FINETUNE).losses[0]
    # Five mean rows among 259 can raise the loss by log(1 + 5 / 259) at most.
    assert 0 <= alone - their_loss(source) < 0.0192
    for layout in layouts:
        records = ranks.run(2, run, f"--load {tmp_path}/in {layout}", FINETUNE)
        assert records[-1].losses[0] == pytest.approx(alone, abs=1e-5)


def test_the_tokenizer_and_family_follow_a_moved_and_fine_tuned_import(tmp_path, monkeypatch):
    source = save_model("mistral", tmp_path / "source")
    theirs = save_tokenizer(source)
    monkeypatch.chdir(tmp_path)
    main(["import-hf", "source", "first"])
    shutil.rmtree(source)
    (tmp_path / "first").rename("moved")
    run("--load moved --save tuned --save-interval 1", FINETUNE)
    monkeypatch.chdir(tmp_path / "tuned")
    main(["export-hf", ".", "../out"])

    out = tmp_path / "out"
    config = json.loads((out / "config.json").read_text())
    assert (config["model_type"], config["vocab_size"]) == ("mistral", 259)
    ours = transformers.AutoTokenizer.from_pretrained(out)
    assert (ours.get_vocab(), ours.chat_template) == (theirs.get_vocab(), theirs.chat_template)
    assert (out / "generation_config.json").exists()
    assert logit_difference(tmp_path / "tuned", out) < 1e-4


def test_what_no_family_can_express_is_named(tmp_path, refusal):
    run(f"{LLAMA} {ONE_STEP} --rotary-percent 0.5 --qk-l2-norm --save {tmp_path}/run", TINY)
    message = refusal(f"export-hf {tmp_path}/run {tmp_path}/out")
    assert "The nearest is phi3" in message
    assert "qk_l2_norm is True" in message
    assert "iter_0000007 does not exist" in refusal(
        f"export-hf {tmp_path}/run {tmp_path}/out --ckpt-step 7"
    )
    assert not (tmp_path / "out").exists()


def test_sinkhorn_routing_is_not_exported_as_mixtral(tmp_path, refusal):
    sinkhorn = "--num-experts 4 --moe-router-load-balancing-type sinkhorn"
    run(f"{LLAMA} {ONE_STEP} {sinkhorn} --save {tmp_path}/run", TINY)
    assert "'sinkhorn' in the checkpoint" in refusal(f"export-hf {tmp_path}/run {tmp_path}/out")
