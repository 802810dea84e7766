"""The interface between the core and its features."""

import argparse
import re
import subprocess
import sys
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
from tests.harness.checking import judged
from tests.harness.processes import ROOT
from tests.harness.runs import train

PACKAGE = Path(megatron_ext.__file__).parent


def own_dests():
    groups = [group for feature in registered_features() for group in feature.option_groups()]
    return [dest for group in groups for dest in group.facts()]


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
    from megatron_ext.features.retro import rules as retro_rules

    parser = build_parser()
    named = {dest for group in exclusive.EXCLUSIVE for dest in group}
    named |= {need.split("=")[0] for facts in parser.facts.values() for need in facts.needs}
    named |= {feature.switch for feature in registered_features()}
    named |= {*" ".join(values._RANGES.values()).split(), *toy._SIZES}
    for module in (exclusive, hardware, layout, support, toy, ema, lora, ptuning, retro_rules):
        for name, table in vars(module).items():
            if name.isupper() and isinstance(table, str) and re.fullmatch(r"\s[a-z0-9_\s]+", table):
                named.update(table.split())
    assert len(named) > 250
    assert named - {action.dest for action in parser._actions} == set()


def test_parsing_loads_no_heavy_library():
    code = """
import sys
from megatron_ext.compat.imports import import_megatron
import_megatron()
before = set(sys.modules)
from megatron_ext.arguments.parsing import read_command
read_command([])
heavy = ("faiss", "h5py", "transformers", "megatron_ext.convert", "megatron_ext.inference")
print(sorted(name for name in set(sys.modules) - before if name.startswith(heavy)))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.strip() == "[]", result.stderr


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--sft --retro-add-retriever", "SFT and Retro are two tasks"),
        ("--task pretrain --sft", "--task pretrain conflicts with the flags of SFT"),
        ("--task dpo", "choose from pretrain, sft, ptune"),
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
