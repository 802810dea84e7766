"""What users bring: a model, a tokenizer, an optimizer and a feature, as in the docs' example."""

import json
import sys

import pytest
import torch
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback
from megatron.training.models.gpt import GPTModelBuilder

from megatron_ext import registry
from megatron_ext.cli import main
from megatron_ext.data.corpus import Corpus
from megatron_ext.preflight.planning.plan import plan
from megatron_ext.preflight.rehearse import rehearse
from tests.harness.checking import judged
from tests.harness.plugins import forget_plugins
from tests.harness.processes import ROOT
from tests.harness.runs import LLAMA, TINY, attempt, largest_difference, train
from tests.test_drop_in import plain_gpt

PLUGIN = f"--plugin {ROOT}/docs/example/my_fork.py"
FORK = f"{PLUGIN} --tokenizer-type Bytes --optimizer rmsprop --embedding-scale 3"


@pytest.fixture(autouse=True)
def forgotten():
    yield
    forget_plugins()


@pytest.fixture
def data(tmp_path):
    (tmp_path / "a.txt").write_text("héllo world, and some more of it\n" * 200)
    words = f"--input {tmp_path}/a.txt --output-prefix {tmp_path}/a --append-eod --workers 1"
    main(f"preprocess {words} --tokenizer-type Bytes {PLUGIN}".split())
    return f"{tmp_path}/a_text_document"


class Greedy(Callback):
    """What the trained model's own forward pass makes of a prompt."""

    @torch.no_grad()
    def on_train_end(self, context):
        gpt = unwrap_model(context.model[0]).eval()
        self.tokens = list(b"wor")
        for _ in range(6):
            row = torch.tensor([self.tokens])
            logits = gpt(row, torch.arange(row.shape[1])[None], None)
            self.tokens.append(int(logits[0, -1, :257].argmax()))
        gpt.train()


def generated(flags, capsys):
    capsys.readouterr()
    main(f"generate --prompt wor --max-new-tokens 6 --json {flags}".split())
    return json.loads(capsys.readouterr().out)["candidates"][0]["tokens"]


@pytest.mark.parametrize("layers", ["", "--spec my_fork layer"])
@pytest.mark.slow
def test_a_fork_from_text_to_text(layers, data, tmp_path, capsys, refusal):
    assert Corpus(data).read(0, 3).tolist() == list("hé".encode())
    flags = f"{FORK} {layers} --data-path {data}"
    assert judged(flags, base=TINY).errors == []
    record = train(flags, f"--save {tmp_path}/run", callbacks=[greedy := Greedy()])
    assert any("pre_mlp_layernorm" in name for name in record.weights) == (not layers)
    planned, _ = plan(f"{TINY} {flags} --vocab-size 257".split())
    assert planned["parameters"] == sum(each.size for each in record.weights.values())
    assert generated(f"--load {tmp_path}/run {PLUGIN}", capsys) == greedy.tokens[3:]

    forget_plugins()
    assert "--plugin" in refusal(f"generate --prompt a --load {tmp_path}/run")
    assert "my_fork" not in sys.modules
    assert "transformers lacks" in refusal(f"export-hf {tmp_path}/run {tmp_path}/out")


@pytest.mark.slow
def test_a_fork_is_rehearsed(data):
    report, _ = rehearse(f"{TINY} {FORK} --spec my_fork layer --data-path {data}".split())
    assert report.failure is None and report.done[-1] == "resume"
    assert not [each for each in report.untried if "spec" in each or "rmsprop" in each]


@pytest.mark.slow
def test_a_checkpoint_alone_imports_nothing_and_names_what_it_needs(corpus, tmp_path, refusal):
    train(f"{PLUGIN} --spec my_fork layer --data-path {corpus} --save {tmp_path}/a --train-iters 1")
    train(f"{PLUGIN} --embedding-scale 2 --data-path {corpus} --save {tmp_path}/b --train-iters 1")
    forget_plugins()
    assert "pass --plugin my_fork" in refusal(f"generate --prompt 1 --load {tmp_path}/a")
    assert "Pass that again" in refusal(f"train {TINY} --mock-data --load {tmp_path}/a --finetune")
    assert "trained with embedding scale" in refusal(f"generate --prompt 1 --load {tmp_path}/b")
    assert "my_fork" not in sys.modules


def test_the_optimizer_is_the_users(corpus):
    flags = f"{PLUGIN} --optimizer rmsprop --data-path {corpus} --train-iters 1 --clip-grad 0"
    before, after = (train(flags, f"--weight-decay 0 --lr {rate}") for rate in (0, 0.01))
    for name, gradient in after.gradients.items():
        # RMSprop's first step, whose mean square is a hundredth of the gradient's square.
        step = 0.01 * gradient / (0.1 * abs(gradient) + 1e-8)
        assert after.weights[name] == pytest.approx(before.weights[name] - step, abs=1e-5), name


def resumed_and_unbroken(flags, folder):
    try:
        with pytest.raises(SystemExit, match=r"^0$"):
            train(flags, f"--save {folder} --exit-interval 2")
        return train(flags, f"--load {folder}").losses, train(flags).losses[2:]
    finally:
        forget_plugins()


@pytest.mark.parametrize("more", ["", "--bf16 --tensor-model-parallel-size 2"])
def test_the_users_optimizer_resumes(more, corpus, tmp_path, ranks):
    flags = f"{PLUGIN} --optimizer rmsprop --data-path {corpus} {more}"
    resumed, unbroken = ranks.run(2, resumed_and_unbroken, flags, tmp_path)[1]
    assert resumed == unbroken and len(resumed) == 3


def test_plugins_are_named_in_yaml_and_saved(corpus, tmp_path):
    (tmp_path / "other.py").write_text("")
    (tmp_path / "a.yaml").write_text(
        f"plugin: [{PLUGIN.split()[1]}, {tmp_path}/other.py]\nembedding_scale: 2\n"
    )
    findings = judged(f"--config {tmp_path}/a.yaml")
    assert (
        findings.errors == [] and "my_fork.py" in findings.config and "other.py" in findings.config
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--plugin nowhere.py", "no such Python file"),
        ("--plugin no_such_module", "No module named 'no_such_module'"),
        ("--plugin {folder}/json.py", "the name json is taken"),
        (f"{PLUGIN} --optimizer rmsprop --fp16", "--optimizer rmsprop does not support --fp16"),
        (f"{PLUGIN} --optimizer rmsprop --use-distributed-optimizer", "not support --use-dist"),
        (f"{PLUGIN} --embedding-scale 0", "must be above 0"),
    ],
)
def test_mistakes(flags, expected, tmp_path):
    (tmp_path / "json.py").write_text("")
    assert expected in " ".join(judged(flags.format(folder=tmp_path)).errors)


class Halving(GPTModelBuilder):
    def build_model(self, *arguments, **options):
        model = super().build_model(*arguments, **options)
        model.embedding.register_forward_hook(lambda _, inputs, output: output / 2)
        return model


@pytest.mark.slow
def test_a_callers_builder_and_provider(corpus, tmp_path, capsys):
    flags = f"{LLAMA} --data-path {corpus} --reset-attention-mask"
    expected = train(flags, "--transformer-impl local")
    assert largest_difference(train(flags, model_provider=plain_gpt), expected) < 1e-5
    halved = train(flags, f"--save {tmp_path}", model_builder=Halving)
    assert largest_difference(halved, train(flags, PLUGIN, "--embedding-scale 0.5")) < 1e-4
    main(f"generate --prompt 1 --load {tmp_path}".split())
    assert "was built by tests.test_registry.Halving" in capsys.readouterr().err
    refused = attempt(lambda: train(flags, "--num-nextn-predict-layers 1", model_builder=Halving))
    assert "needs --share-mtp-embedding-and-output-weight" in refused


def test_an_optimizer_that_cannot_be_saved_stops_at_once(corpus):
    registry.register_optimizer("nadam", lambda groups, config: torch.optim.NAdam(groups))
    assert "keeps mu_product" in attempt(train, f"--optimizer nadam --data-path {corpus}")
