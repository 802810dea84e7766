"""YAML files and recipes."""

import os
import shlex

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from megatron_ext import pretrain
from megatron_ext.arguments.parsing import read_command
from megatron_ext.arguments.yaml.files import recipe_names
from megatron_ext.arguments.yaml.interpolation import Interpolator, escape
from megatron_ext.errors import UsageError
from tests.harness.checking import judged
from tests.harness.ranks import dist_url
from tests.harness.runs import train


@pytest.fixture
def write(tmp_path):
    def save(content, name="run.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / name)

    return save


def parsed(*words):
    command = read_command(words)
    assert command.problems == []
    return vars(command.args) | {"config": None}


def problems(*words):
    try:
        return " ".join(read_command(words).problems)
    except UsageError as error:
        return str(error)


CLEAN = "lr: 0.00001\nnum_layers: 2\nswiglu: true\nbf16: false\ndata_path: [0.5, a, 0.5, b]\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("0.00001", "1e-5"),
        CLEAN.replace(" 2", " '2'").replace("0.00001", '"1e-5"'),
        CLEAN.replace("true", "True").replace("false", "False"),
        CLEAN.replace("true", "yes").replace("false", "no"),
        CLEAN.replace("_", "-").replace("[0.5, a, 0.5, b]", "0.5 a 0.5 b"),
        "model:\n  sizes:\n    num-layers: 2\n" + CLEAN.replace("num_layers: 2\n", ""),
    ],
)
def test_each_way_to_write_a_file_equals_the_flags(content, write):
    flags = "--lr 1e-5 --num-layers 2 --swiglu --data-path 0.5 a 0.5 b"
    assert parsed("--config", write(content)) == parsed(*flags.split())


@pytest.mark.parametrize("flag", ["--config", "--yaml-cfg"])
def test_typed_flags_beat_later_files_which_beat_earlier_ones(flag, write):
    write("lr: 0.1\nseed: 1\nmin_lr: 0.01\nswiglu: true\nbf16: true\n", "base.yaml")
    run = write("extends: base.yaml\nseed: 2\nclip_grad: 3\nswiglu: false\n")
    args = parsed("--lr", "0.5", flag, run, "--config", write("clip_grad: 4", "b.yaml"), "--fp16")
    assert [args[key] for key in ("lr", "seed", "min_lr", "clip_grad")] == [0.5, 2, 0.01, 4]
    assert [args[key] for key in ("swiglu", "bf16", "fp16")] == [False, False, True]


def test_references_follow_typed_flags_and_the_environment(write, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/fast disk")
    run = write("""
        vars: {name: first}
        seq_length: 8
        max_position_embeddings: ${seq_length}
        save: ${oc.env:SCRATCH}/${vars.name}
        load: ${save}
        wandb_project: ${oc.env:UNSET_FOR_THIS_TEST,none}
    """)
    args = parsed("--config", run, "--seq-length", "16")
    assert (args["max_position_embeddings"], args["load"]) == (16, "/fast disk/first")
    assert args["wandb_project"] == "none"


@pytest.mark.parametrize(
    ("content", "flags", "dest", "value"),
    [
        (
            "use_rotary_position_embeddings: true",
            "--position-embedding-type none",
            "use_rotary_position_embeddings",
            False,
        ),
        (
            "extends: deepseek-v3",
            "--num-nextn-predict-layers 2 --mock-data",
            "mtp_num_layers",
            None,
        ),
        ("extends: llama3-8b", "--train-data-path a", "split", None),
        ("use_custom_fsdp: 0", "", "use_megatron_fsdp", False),
        ("use_custom_fsdp: 1", "", "use_megatron_fsdp", True),
        (
            "use_custom_fsdp: yes\nlater: {use_megatron_fsdp: false}",
            "",
            "use_megatron_fsdp",
            False,
        ),
        ("extends: tiny\nactivation_func: gelu", "", "swiglu", False),
        ("logging:\nnum_layers: ${tensor_model_parallel_size}", "", "num_layers", 1),
    ],
)
def test_the_last_word_wins_under_any_spelling(content, flags, dest, value, write):
    assert parsed("--yaml-cfg", write(content), *flags.split())[dest] == value


@given(st.text("${}\\?:a. '\"", min_size=1, max_size=12))
def test_escaped_text_means_itself(text):
    assert Interpolator({"key": escape(text)}, lambda _: None).resolve("key") == text


DOUBLING = "".join(f"  v{n + 1}: ${{vars.v{n}}}${{vars.v{n}}}\n" for n in range(14))
ALIASES = "".join(f"a{n + 1}: &a{n + 1} {{x: *a{n}, y: *a{n}, z: *a{n}}}\n" for n in range(14))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lr: ???", "run.yaml:1: lr: it must be given. Pass --lr."),
        ("\nnum_layer: 2", "run.yaml:2). Did you mean --num-layers?"),
        ("num_layers: two", "run.yaml:1)"),
        ("swiglu: perhaps", "true or false"),
        ("save: ${oc.env:UNSET_FOR_THIS_TEST}", "UNSET_FOR_THIS_TEST is not set"),
        ("lr: [1,", "not valid YAML"),
        ("- lr", "expected lines of the form"),
        ("lr: !!python/name:os.getcwd ''", "without a tag"),
        ("config_version: 2", "newer megatron_ext"),
        (b"lr: 1\nsave: caf\xe9", "run.yaml, line 2: not valid Unicode"),
        ("lr: 1\nsave: a\x01", "run.yaml:2: not valid YAML"),
        ("extends: nowhere", "neither a file nor a recipe"),
        ("extends: run.yaml", "circular extends"),
        ("save: ${load}\nload: ${save}", "circular references"),
        ("a: &a {b: *a}", "limit of 16"),
        pytest.param("a: " + "[" * 5000, "limit of 16", id="deep"),
        pytest.param("#" * (2**20 + 1), "limit of 1 MiB", id="large"),
        pytest.param("a0: &a0 {lr: 1}\n" + ALIASES, "limit of 50,000", id="aliases"),
        pytest.param(f"vars:\n  v0: x\n{DOUBLING}save: ${{vars.v14}}", "limits of", id="doubling"),
    ],
)
def test_a_bad_file_is_refused_with_its_place_or_the_limit(content, message, write):
    assert message in problems("--config", write(content))


def test_a_file_may_be_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, "lr: 0.5".encode("utf-16"))
    os.close(writing)
    try:
        assert parsed("--config", f"/dev/fd/{reading}")["lr"] == 0.5
    finally:
        os.close(reading)


def test_upstreams_nested_layout_goes_through_the_same_checks(write):
    run = write("""
        language_model:
          num_layers: 8
          num_moe_experts: null
          activation_func: swiglu
          gated_linear_unit: True
          add_bias_linear: False
          init_method: null
        model_parallel:
          pipeline_model_parallel_size: 2
          virtual_pipeline_model_parallel_size: null
          params_dtype: null
          bf16: True
        num_layers_per_virtual_pipeline_stage: 2
    """)
    flags = "--num-layers 8 --swiglu --disable-bias-linear --pipeline-model-parallel-size 2 --bf16"
    assert parsed("--yaml-cfg", run) == parsed(
        *flags.split(), "--num-layers-per-virtual-pipeline-stage=2"
    )
    assert judged(f"--yaml-cfg {run}").errors == []


@pytest.mark.parametrize("name", [name for name in recipe_names() if "ptune" not in name])
def test_each_recipe_passes_the_check(name):
    data = {"tiny": "", "retro-tiny": "--retro-project-dir p"}.get(name, "--data-path corpus")
    findings = judged(f"--config {name} {data}", base="--skip-files")
    assert findings.errors == []
    expected = ("assuming a world size", "without --q-lora-rank", "--skip-files")
    assert [note for note in findings.notices if not note.startswith(expected)] == []


def train_from(*words):
    from megatron.training.callbacks import Callback

    losses = []

    class Recorder(Callback):
        def on_train_step_end(self, context):
            losses.append(float(context.loss_dict["lm loss"]))

    pretrain([*words, "--dist-url", dist_url()], callbacks=[Recorder()])
    return losses


def test_the_saved_config_reproduces_its_run(ranks, tmp_path):
    folder = tmp_path / "a ${b} ??? c"
    flags = ["--config", "tiny", "--train-iters", "3", "--megatron-version", "0.11"]
    (first,) = ranks.run(1, train_from, *flags, "--save", str(folder))
    saved = folder / "config.yaml"
    assert yaml.safe_load(saved.read_text())["config_version"] == 1
    assert ranks.run(1, train_from, "--config", str(saved)) == [first]
    assert parsed("--config", str(saved))["save"] == str(folder)


def test_a_file_beats_the_checkpoint_which_beats_the_default(ranks, write, tmp_path):
    ranks.run(1, train, f"--mock-data --train-iters 1 --swiglu --rotary-base 77 --save {tmp_path}")
    run = write("rotary_base: 5\nmock_data: true\nlr: 0.1\ntrain_iters: 2\nseq_length: 32")
    flags = f"--use-checkpoint-args --load {tmp_path} --finetune --micro-batch-size 1"
    values = judged(f"--config {shlex.quote(run)} {flags} --hidden-dropout 0.5", base="").values
    assert values["--rotary-base"] == {"value": "5", "source": f"{run}:1"}
    assert values["--swiglu"] == {"value": True, "source": "checkpoint"}
    assert "--use-checkpoint-args" not in values  # It would undo a file's `swiglu: false`.
    assert values["--hidden-dropout"] == {"value": "0.5", "source": "command line"}
