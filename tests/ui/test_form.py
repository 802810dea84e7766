import shlex
import subprocess

import pytest

from megatron_ext.cli import main
from megatron_ext.errors import UsageError
from megatron_ext.ui import form, preview, runs
from megatron_ext.ui.texts import TEXTS
from tests.harness.checking import judged

NASTY = "a b'; touch $HOME/x #\n$(id)"


def words(recipe="tiny", sharding="recipe", extra="", **values):
    return form.words_of(recipe, form.defaults(recipe) | values, sharding, extra)


def test_only_changes_become_flags():
    assert words() == ["--config=tiny"] and set(form.FIELDS) <= TEXTS.keys()
    assert words(lr="-1", data_path="1 'a b'", sft=True)[1:] == [
        "--data-path",
        "1",
        "a b",
        "--sft",
        "--lr=-1",
    ]


def test_extra_parameters_in_both_forms():
    as_json = '{"seed": 7, "bf16": true, "fp16": false, "profile-ranks": [0, 1], "compile": false}'
    assert words(extra=as_json)[1:] == [
        "--seed=7",
        "--bf16",
        "--profile-ranks",
        "0",
        "1",
        "--no-compile",
    ]
    assert words(extra="--seed 7 \\\n --save 'a b'")[1:] == ["--seed", "7", "--save", "a b"]
    for wrong in ("{seed: 7}", "--save 'a", '{"swigul": false}'):
        with pytest.raises(UsageError, match="extra parameters"):
            words(extra=wrong)


def test_false_and_null_take_back_what_the_recipe_sets():
    flags = words(extra='{"swiglu": false, "disable-bias-linear": false, "log_interval": null}')
    assert not {"--swiglu", "--disable-bias-linear", "--log-interval"} & set(flags)
    assert judged(shlex.join(flags), base="--skip-files").errors == []


def test_a_written_out_recipe_still_yields_to_typed_flags():
    flags = words("llama3-8b", "zero0", "--fp16", micro_batch_size="2")
    assert not {"--bf16", "--micro-batch-size", "--use-distributed-optimizer"} & set(flags)


def test_one_process_can_be_asked_for():
    assert words("mixtral-8x7b", world_size="1")[1:] == ["--world-size=1"]


@pytest.mark.parametrize("preset", form.SHARDING)
def test_each_sharding_preset_passes_the_check_or_says_why_not(preset):
    flags = words("llama3-8b", preset, data_path="corpus", world_size="8")
    findings = judged(shlex.join(flags), base="--skip-files")
    if preset in ("zero2_offload", "zero3_offload"):
        assert "cannot copy FSDP's sharded gradients" in findings.errors[0]
        return
    assert findings.errors == []
    assert ("--use-distributed-optimizer" in findings.command) == (preset != "zero0")


def test_text_stays_text_in_what_is_copied():
    found = preview._preview(
        words(extra=shlex.join(["--save", NASTY]), world_size="16", global_batch_size="64"),
        True,
        "80",
    )
    for script in (found.command, found.slurm):
        stand_ins = 'srun() { printf "%s\\0" "$@"; }; torchrun() { srun "$@"; }\n'
        output = subprocess.run(["bash", "-c", stand_ins + script], capture_output=True, text=True)
        assert NASTY in output.stdout.split("\0")


def test_a_reused_process_number_is_not_signalled(tmp_path):
    (tmp_path / "run.json").write_text('{"version": 1, "save": "s", "processes": [[1, "other"]]}')
    assert runs.Run(tmp_path).living() == [] and runs.Run(tmp_path).state == "ended"
    (tmp_path / "log.txt").write_text("rank 1: error: lost contact\n")
    assert runs.Run(tmp_path).state == "failed"


def test_a_newer_releases_run_is_not_signalled(tmp_path):
    (tmp_path / "run.json").write_text('{"version": 2}')
    with pytest.raises(UsageError, match="newer megatron_ext"):
        runs.Run(tmp_path).stop()


def test_another_address_needs_a_password(refusal, monkeypatch):
    monkeypatch.delenv("MEGATRON_EXT_PASSWORD", raising=False)
    assert "Set a password" in refusal("ui --host 0.0.0.0")


@pytest.mark.slow
def test_the_page_lists_the_runs_in_the_given_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    import gradio

    for folder in ("runs/usual", "elsewhere/chosen"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "run.json").write_text("{}")
    pages = []
    monkeypatch.setattr(gradio.Blocks, "launch", lambda page, **_: pages.append(page))
    monkeypatch.setattr(gradio.Blocks, "block_thread", lambda page: None)
    monkeypatch.chdir(tmp_path)
    main(["ui", "--runs-dir", "elsewhere"])

    handlers = pages[0].fns.values()
    (on_load,) = (each for each in handlers if each.targets[0][1] == "load" and not each.inputs)
    assert on_load.fn()["choices"] == ["chosen"]
