"""The interface between the core and its features."""

import argparse
import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

import megatron_ext
from megatron_ext import features
from megatron_ext.arguments import exclusive
from megatron_ext.arguments.parser import build_parser
from megatron_ext.feature import registered_features
from megatron_ext.preflight import toy
from megatron_ext.rules import hardware, layout, support, values
from megatron_ext.rules.variants import VariantOptions
from tests.harness.checking import judged
from tests.harness.processes import ROOT
from tests.harness.runs import TINY, train

PACKAGE = Path(megatron_ext.__file__).parent


def own_dests():
    groups = {group for feature in registered_features() for group in feature.option_groups()}
    return [dest for group in groups for dest in group.facts()]


def is_for_conversion(path):
    return "convert" in path.parts or path.name == "variants.py"


def test_no_core_file_names_a_features_flags():
    patterns = ["prompt_tuning"]
    for dest in own_dests():
        # One word, such as "template", also has its ordinary meaning.
        patterns.append(dest if "_" in dest else rf"args\.{dest}|\"{dest}\"")
        patterns.append(f"--{dest.replace('_', '-')}")
    mention = re.compile(rf"(?<![\w-])(?:{'|'.join(patterns)})(?![\w-])")
    found = [
        f"{path.relative_to(PACKAGE)}: {name}"
        for path in PACKAGE.rglob("*.py")
        if path.relative_to(PACKAGE).parts[0] not in ("features", "ui")  # The form has fields.
        for name in mention.findall(path.read_text())
        # A conversion describes a family's layers with these. A plain run imports none of that.
        if not (
            name.strip("-").replace("-", "_") in VariantOptions.facts() and is_for_conversion(path)
        )
    ]
    assert len(patterns) > 100 and found == []


def test_each_option_is_declared_once():
    from megatron.training.arguments import add_megatron_arguments

    from megatron_ext.arguments.run_options import OPTION_GROUPS

    dests = own_dests() + [dest for group in OPTION_GROUPS.values() for dest in group.facts()]
    assert len(dests) == len(set(dests))
    upstreams = add_megatron_arguments(argparse.ArgumentParser())._actions
    assert {action.dest for action in upstreams} & set(dests) == {"chat_template"}  # A file here.


def test_each_dest_in_a_table_exists():
    """A misspelt one would be a rule that never applies."""
    from megatron_ext.features import ema, lora, ptuning
    from megatron_ext.features.alignment import task as alignment
    from megatron_ext.features.alignment.online import ppo
    from megatron_ext.features.alignment.online import task as online
    from megatron_ext.features.retro import rules as retro_rules

    parser = build_parser()
    named = {dest for group in exclusive.EXCLUSIVE for dest in group}
    named |= {need.split("=")[0] for facts in parser.facts.values() for need in facts.needs}
    named |= {feature.switch for feature in registered_features() if feature.switch}
    named |= {*" ".join(values._RANGES.values()).split(), *toy._SIZES}
    ours = (ema, lora, ptuning, retro_rules, alignment, online, ppo)
    for module in (exclusive, hardware, layout, support, toy, *ours):
        for name, table in vars(module).items():
            if name.isupper() and isinstance(table, str) and re.fullmatch(r"\s[a-z0-9_\s]+", table):
                named.update(table.split())
    assert len(named) > 250
    assert named - {action.dest for action in parser._actions} == set()


@pytest.mark.slow
def test_a_plain_run_needs_only_a_small_core_and_features_import_little(corpus, tmp_path):
    code = """
import json, sys
import megatron_ext.features
listed = megatron_ext.features.BUILT_IN
megatron_ext.features.BUILT_IN = listed[:1]
megatron_ext.pretrain()
before = dict(sys.modules)
megatron_ext.features.BUILT_IN = listed
from megatron_ext.arguments.parsing import read_command
read_command([])
core = [each.__file__ for name, each in before.items() if name.startswith("megatron_ext")]
print(json.dumps({"core": core, "later": sorted(sys.modules.keys() - before.keys())}))
"""
    flags = f"{TINY} --data-path {corpus} --save {tmp_path}".split()
    result = subprocess.run([sys.executable, "-c", code, *flags], capture_output=True, text=True)
    assert result.returncode == 0 and (tmp_path / "iter_0000005").is_dir(), result.stderr
    found = json.loads(result.stdout.splitlines()[-1])
    assert 5_000 < sum(len(Path(path).read_text().splitlines()) for path in found["core"]) < 12_000
    heavy = (
        "faiss",
        "h5py",
        "mlflow",
        "transformers",
        "megatron_ext.convert",
        "megatron_ext.infer",
    )
    assert [name for name in found["later"] if name.startswith(heavy)] == []


def test_no_folder_is_a_heap():
    sizes = Counter(path.parent for path in PACKAGE.rglob("*.py") if path.name != "__init__.py")
    assert [folder.name for folder, modules in sizes.items() if modules > 15] == []


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--sft --retro-add-retriever", "SFT and Retro are two tasks"),
        ("--task pretrain --sft", "--task pretrain conflicts with the flags of SFT"),
        ("--task kto", "choose from pretrain, sft, ptune, reward, dpo, grpo, ppo"),
        ("--classes a b", "unknown flag --classes"),
        ("--task ptune", "missing --load"),
    ],
)
def test_a_run_has_one_task(flags, expected):
    assert expected in " ".join(judged(flags).errors)


def test_the_task_flag_is_another_spelling():
    assert judged("--task sft").errors == [] and "--sft" in judged("--task sft").values


@pytest.fixture
def example(tmp_path, monkeypatch):
    """The worked example of the architecture page, registered as it says."""
    page = (ROOT / "docs/architecture.md").read_text()
    (code,) = re.findall(r"```python\n(# megatron_ext/features/neftune.py\n.*?)```", page, re.S)
    (tmp_path / "neftune.py").write_text(code)
    monkeypatch.setattr(features, "__path__", [*features.__path__, str(tmp_path)])
    (line,) = re.findall(r'`"(megatron_ext.features.neftune:\w+)"`', page)
    monkeypatch.setattr(features, "BUILT_IN", (*features.BUILT_IN, line))
    yield code
    del sys.modules["megatron_ext.features.neftune"]


def test_the_worked_example(example, corpus):
    from megatron.core.utils import unwrap_model
    from megatron.training.callbacks import Callback

    class Spy(Callback):
        def on_train_start(self, context):
            embedding = unwrap_model(context.model[0]).embedding
            tokens = torch.arange(32)[None]
            clean = embedding.eval()(tokens, tokens)
            self.noise = (embedding.train()(tokens, tokens) - clean).detach()

    flags = f"--data-path {corpus} --train-iters 2 --lr 0"
    plain = train(flags)
    noisy = train(flags, "--neftune-alpha 16", callbacks=[spy := Spy()])
    # The paper's noise is uniform, up to alpha over the root of length times width.
    assert 0.49 < spy.noise.abs().max() <= 16 / (32 * 32) ** 0.5 + 1e-6
    assert noisy.losses != plain.losses and noisy.validation_losses == plain.validation_losses
    assert judged("--neftune-alpha -1").errors == ["--neftune-alpha -1 must be above 0."]
    refused = judged("--neftune-alpha 5 --dataloader-inter-document-masking").errors
    assert refused == ["NEFTune does not support --dataloader-inter-document-masking."]
    assert len(example.splitlines()) < 60


@pytest.mark.parametrize(
    "text",
    ["task: ${oc.env:NO_SUCH_VARIABLE,ptune}", "task: ptune\nvars: {task: sst2}", "task: [ptune]"],
)
def test_yaml_names_a_task_in_any_of_its_ways(text, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    findings = judged(f"--config {tmp_path}/a.yaml --load x --classes a b", base="--skip-files")
    assert findings.errors == [] and findings.values["--task"]["value"] == "ptune"


def test_a_scripts_own_task_flags_stay_its_own(argv):
    def provider(parser):
        parser.add_argument("--training-task", default="sft")
        return parser

    argv("--task RACE")
    args = megatron_ext.parse_args(provider, ignore_unknown_args=True)
    assert args.training_task == "sft" and not args.sft
