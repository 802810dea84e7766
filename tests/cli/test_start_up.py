"""Commands that need nothing of Megatron do not wait for its import."""

import json
import subprocess
import sys
from argparse import ArgumentParser

import numpy as np
import pytest
from megatron.core.datasets.indexed_dataset import DType

from megatron_ext.arguments.options import Options
from megatron_ext.arguments.parser import add_options
from megatron_ext.arguments.tool_flags import add_tool_flags
from megatron_ext.data.corpus import INDEX_DTYPES
from tests.data.conftest import bpe, clean, flags, source  # noqa: F401
from tests.harness.runs import train

# After each command, it prints the exit code and which heavy packages have been imported.
PROBE = """
import json, sys
from megatron_ext import parse_and_validate_args, parse_args, pretrain, remove_original_params
from megatron_ext.cli import main

report = {}
for command in sys.argv[1:]:
    code = 0
    try:
        main(command.split())
    except SystemExit as stop:
        code = stop.code
    report[command] = [code, *{"torch", "megatron", "transformers"} & sys.modules.keys()]
print(json.dumps(report))
"""


def probe(*commands):
    result = subprocess.run(
        [sys.executable, "-c", PROBE, *commands], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1]), result.stdout


@pytest.mark.slow
def test_they_import_neither_torch_nor_megatron(corpus, source, clean, tmp_path):  # noqa: F811
    run = tmp_path / "run"
    train(f"--data-path {corpus} --train-iters 1 --log-interval 1 --save {run}")
    exit_codes = {
        "--help": 0,
        "--version": 0,
        "trian": 2,
        "ui --help": 0,
        "import-hf --help": 0,
        "import-hf only-a-source": 2,
        "train-tokenizer --help": 0,
        f"train-tokenizer --input {source} --output {tmp_path} --vocab-size 300": 0,
        "plot --help": 0,
        f"plot {run} --output {tmp_path}/loss.png": 0,
        f"inspect {run} {run}/iter_0000001": 0,
        f"inspect {corpus} {clean} --samples 60": 0,
        f"inspect {tmp_path}/nothing": 2,
    }
    report, output = probe(*exit_codes)
    assert report == {command: [code] for command, code in exit_codes.items()}
    assert "fox" in output and "--load takes step 1" in output


@pytest.mark.slow
def test_megatron_is_imported_once_it_is_needed_and_garbage_is_still_collected(corpus):
    code = f"""
import gc
from megatron_ext.cli import main
main("inspect {corpus} --tokenizer-type NullTokenizer --vocab-size 300".split())
assert gc.isenabled() and gc.get_freeze_count() > 100_000
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0 and "documents" in result.stdout, result.stderr
    assert result.stderr == ""


def tool_options():
    from megatron_ext.cli import plot, ui
    from megatron_ext.convert import options as convert
    from megatron_ext.features.ptuning import options as ptuning
    from megatron_ext.features.retro.store import options as retro
    from megatron_ext.inference import options as inference
    from megatron_ext.preprocess import options as preprocess

    modules = (plot, ui, convert, ptuning, retro, inference, preprocess)
    classes = [each for module in modules for each in vars(module).values() if type(each) is type]
    return [each for each in classes if issubclass(each, Options) and each is not Options]


@pytest.mark.parametrize("options", tool_options(), ids=lambda each: each.__name__)
def test_our_flags_are_those_that_upstreams_factory_makes(options):
    ours = ArgumentParser()
    theirs = ArgumentParser()
    add_tool_flags(ours, "title", options)
    add_options(theirs, "title", options)
    assert list(map(repr, ours._actions)) == list(map(repr, theirs._actions))
    assert ours.format_help() == theirs.format_help()
    assert ours.facts == theirs.facts


def test_the_codes_of_an_index_are_upstreams():
    ours = {code: np.dtype(name) for code, name in INDEX_DTYPES.items()}
    assert ours == {kind.value: np.dtype(DType.dtype_from_code(kind.value)) for kind in DType}
