"""A loaded model is the one that was trained, and mistakes in using it are told plainly."""

import json

import pytest
import torch
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback

from megatron_ext.cli import main
from megatron_ext.inference.loading import open_checkpoint
from tests.harness.runs import train
from tests.inference.conftest import MODELS

TOKENS = torch.arange(5, 25)[None]


@pytest.mark.parametrize("name", ["scaled", "sinks", "unusual"])
def test_the_loaded_model_gives_the_trained_models_logits(name, corpus, tmp_path):
    class Witness(Callback):
        def on_train_end(self, context):
            gpt = unwrap_model(context.model[0]).eval()
            self.logits = gpt(TOKENS, TOKENS - 5, None).detach()

    flags = f"--train-iters 1 --eval-iters 0 --data-path {corpus} --save {tmp_path}"
    train(MODELS[name], flags, callbacks=[witness := Witness()])
    with open_checkpoint(tmp_path / "iter_0000001") as model:
        assert torch.allclose(model.logits(TOKENS), witness.logits, atol=1e-5)


def test_a_long_prompt_does_not_shorten_the_others(checkpoint, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("1 2\n" + "7 " * 31)
    folder = checkpoint("gpt2")
    capsys.readouterr()
    main(f"generate --load {folder} --prompts-file {tmp_path}/prompts.txt --eod-token 0".split())
    results = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [len(each["candidates"][0]["tokens"]) for each in results] == [31, 2]


def test_stop_strings_add_up_and_can_begin_the_continuation(checkpoint, capsys):
    folder = checkpoint("gpt2")
    capsys.readouterr()
    main(["generate", f"--load={folder}", "--prompt=1", "--json", "--stop", " ", "--stop", "x"])
    output = capsys.readouterr()
    assert len(json.loads(output.out)["candidates"][0]["tokens"]) == 1
    assert "last one wins" not in output.err


def test_speculation_reports_its_acceptance(checkpoint, capsys):
    main(f"generate --load {checkpoint('llama')} --prompt 1 --speculative".split())
    assert "accept" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--output new/", "must name a file"),
        ("--temperature 1e-45", "too small"),
        ("--num-beams 2 --length-penalty 2000", "at least -20 and at most 20"),
        ("--ckpt-step 5", "has: iter_0000002"),
    ],
)
def test_mistakes(flags, expected, checkpoint, refusal):
    assert expected in refusal(f"generate --load {checkpoint('gpt2')} --prompt 1 {flags}")
