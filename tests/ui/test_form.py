"""From a form to a command, and from a pasted command to a form."""

import json
import random
import shlex

import pytest

from megatron_ext.arguments.parsing import read_command
from megatron_ext.errors import UsageError, dests_of
from megatron_ext.ui.setup.fields import FIELDS, TASKS, Kind, empty_form, tidied
from megatron_ext.ui.setup.filling import with_call, with_layout
from megatron_ext.ui.setup.form import gigabytes, paths_in, typing_mistakes, words_of
from megatron_ext.ui.setup.pasting import training_call
from tests.harness.checking import judged


def words(**values):
    return words_of(empty_form() | values)


def pasted(text, form):
    return with_call(form, training_call(text))


def meaning(flags):
    command = read_command(flags)
    assert command.problems == []
    values = {dest: value for dest, value in vars(command.args).items() if dest != "config"}
    return values | {"sft": None, "megatron_ext_task": command.task.name}


def test_only_what_is_typed_and_shown_becomes_a_flag():
    assert words() == ["--config=tiny"]
    assert words(lr=" -1 ", dpo_beta="2", lora_rank="4", hf_model="m")[1:] == ["--lr=-1"]
    assert words(task="dpo", source="hf_model", hf_model="m", dpo_beta="2", lora=True) == [
        "--task=dpo",
        "--lora-rank=8",
        "--hf-model=m",
        "--dpo-beta=2",
    ]


@pytest.mark.parametrize("name", [name for name, field in FIELDS.items() if field.is_flag])
def test_each_field_reaches_its_flag(name):
    field = FIELDS[name]
    shown = {other: values[0] for other, values in field.when.items()}
    last = field.choices[-1:]
    value = {Kind.SWITCH: True, Kind.TICKS: [*last], Kind.MENU: "".join(last)}.get(field.kind, "3")
    args = read_command(words(**{"hf_model": "m", **shown, name: value})).args
    assert getattr(args, name) in (value, [value], 3)


@pytest.mark.parametrize(
    ("text", "paths"),
    [
        ("bob's data.jsonl", ["bob's data.jsonl"]),
        ("\n  a b \r\n\nc\n", ["a b", "c"]),
        ('"a b"', ["a b"]),
        ("2024 chats.jsonl", ["2024 chats.jsonl"]),
        ("0.7 web pages\n0.3\tcode", ["0.7", "web pages", "0.3", "code"]),
        ("~/a\n--b", ["/home/me/a", "./--b"]),
    ],
)
def test_each_line_is_one_path(text, paths, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert paths_in(text) == paths


def test_typing_mistakes():
    sizes = ["80", "80GB", "80 gib", "81920MiB", "0", "8O", "-1", "1,5"]
    assert [*map(gigabytes, sizes)] == [80, 80, 80, 80, 0, None, None, None]
    wrong = {"lr": "abc", "train_iters": "1e4", "gpu_memory": "0", "name": "../a", "save": "${X}"}
    assert typing_mistakes(empty_form() | wrong).keys() == wrong.keys()
    assert typing_mistakes(empty_form() | {"lr": "1e-4", "name": "第 1 次", "dpo_beta": "x"}) == {}


def test_values_that_do_not_suit_their_fields_are_left_out():
    stored = {"lr": "3", "task": "gone", "lora": "yes", "old": 1, "lora_targets": [["q"]]}
    assert tidied(stored) == empty_form() | {"lr": "3"}
    assert tidied(None) == tidied([]) == empty_form()


def test_extra_parameters_in_both_forms():
    as_json = '{"seed": 7, "bf16": true, "fp16": false, "profile-ranks": [0, 1], "compile": false}'
    expected = "--seed=7 --bf16 --profile-ranks 0 1 --no-compile"
    assert words(extra=as_json)[1:] == expected.split()
    assert words(extra="--seed 7 \\\n --save 'a b'")[1:] == ["--seed", "7", "--save", "a b"]
    for wrong in ("{seed: 7}", "--save 'a", '{"swigul": false}', "seed 7"):
        with pytest.raises(UsageError) as raised:
            words(extra=wrong)
        assert dests_of(raised.value.problems) == {"extra"}


def test_a_recipes_settings_can_be_taken_back():
    flags = words(
        extra='{"swiglu": false, "log_interval": null}', leave_out="--disable-bias-linear"
    )
    assert not {"--swiglu", "--disable-bias-linear", "--log-interval"} & set(flags)
    assert judged(shlex.join(flags), base="--skip-files").errors == []


def test_a_written_out_recipe_still_yields_to_typed_flags():
    flags = words(recipe="llama3-8b", sharding="zero0", extra="--fp16 --mock-data", lr="2")
    assert not {"--bf16", "--use-distributed-optimizer"} & set(flags) and flags.count("--lr") == 1


def test_a_checkpoint_needs_no_other_field_and_its_defaults_yield():
    start = {"source": "checkpoint", "pretrained_checkpoint": "base", "task": "sft"}
    args = read_command(words(**start, lora=True)).args
    assert (args.lr, args.train_epochs, args.eval_iters) == (2e-4, 1, 0)
    args = read_command(words(**start, lr="1", split="9,1", extra="--train-samples 8")).args
    assert (args.lr, args.train_epochs, args.eval_iters) == (1, None, 10)


_PIECES = [
    ["--config tiny", "--hf-model 'a b'", "--num-layers 2", "--config tiny --hf-model m"],
    ["", "--sft", *(f"--task {task}" for task in TASKS)],
    ["", '--data-path "bob\'s x"', "--data-path 1 a 2 'b c'", "--data-path 1 a", "--data-path a b"],
    ["", "--lora-rank 4 --lora-targets q v", "--lora-alpha 3", "--lora_rank=2"],
    ["", "--lr 1 --lr 2", "--lr=-1", "--optimizer sgd", "--split 9,1"],
    ["", "--swiglu --seed 3", "--truncation-strategy left --predict-with-generate"],
]


@pytest.mark.parametrize("seed", range(12))
def test_a_pasted_command_means_the_same_in_the_form(seed):
    generator = random.Random(seed)
    flags = " ".join(map(generator.choice, _PIECES))
    form = tidied(json.loads(json.dumps(pasted(f"python pretrain_gpt.py {flags}", empty_form()))))
    assert meaning(words_of(form)) == meaning(shlex.split(flags))


@pytest.mark.parametrize(
    "text",
    [
        "--lr 3 --swiglu",
        "--lr 3\n--swiglu\n",
        "\ufeff$ megatron-ext\u00a0check --lr=3 \\\r\n  --swiglu  # Don't.",
        'A="--lr 3"\nB=(\n  --swiglu\n)\nN=8',
        "python tools/preprocess_data.py --input a\npython pretrain_gpt.py --lr 3 --swiglu | tee a",
        'run="python pretrain_gpt.py --lr 3 --swiglu"\necho $run\nsrun -l sh -c "${run}" 2>&1',
    ],
)
def test_flags_are_found_as_people_paste_them(text):
    form = pasted(text, empty_form() | {"weight_decay": "9", "name": "kept"})
    assert form == empty_form() | {
        "source": "flags",
        "lr": "3",
        "extra": "--swiglu",
        "name": "kept",
    }


def test_what_only_a_shell_knows_is_marked_and_not_guessed(tmp_path):
    form = pasted(
        f"""
        DATA=$1; LR=1; STAMP=$(touch {tmp_path}/ran); MORE="--swiglu"
        if [ $BIG ]; then LR=2; MORE+=" --bf16"; fi
        torchrun --nnodes $NODES --nproc-per-node 8 pretrain_gpt.py --data-path $DATA --lr $LR \\
            --save out/$STAMP --train-iters ${{STEPS:-5}} $MORE
        """,
        empty_form(),
    )
    marked = typing_mistakes(form)
    assert marked == dict.fromkeys(["data_path", "lr", "world_size", "save", "extra"], "variable")
    assert form["train_iters"] == "5" and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ls -l", "no training command"),
        ("python pretrain_bert.py --num-layers 2", "does not train a GPT"),
        ("megatron-ext train --lr 1\nmegatron-ext train --lr 2", "several training commands"),
        ("A=1\n--save 'a", "the ' in line 2 is never closed"),
        ("A=x\n" + "A=$A$A\n" * 40, "limit of 1 MiB"),
        ("A='eval $A'; eval $A", "nests too deeply"),
    ],
)
def test_a_text_that_cannot_be_read_says_why(text, message):
    with pytest.raises(UsageError, match=message):
        pasted(text, empty_form())


def test_no_group_of_flags_and_no_size_is_lost():
    text = """A="--layernorm-epsilon 1e-6"; B="--dpo-beta 0.5 --task dpo"; C="--swiglu"
        if true; then C="$C --bf16"; fi; DIST=(--nnodes 2 --nproc_per_node 8)"""
    form = pasted(text, empty_form())
    assert (form["task"], form["world_size"]) == ("dpo", "16")
    assert "--layernorm-epsilon" in form["extra"] and form["dpo_beta"] == "0.5"
    assert "${C}" in form["extra"]
    assert pasted("torchrun $DIST pretrain_gpt.py --lr 1", form)["world_size"] == "${DIST}"


def test_what_a_form_cannot_hold_is_listed():
    text = "cd /data; source a.sh; export A=1\nCUDA_VISIBLE_DEVICES=4 python my.py --num-layers 2"
    expected = ["my.py", "cd /data", "source a.sh", "export A", "export CUDA_VISIBLE_DEVICES"]
    assert training_call(text).left_out == expected


def test_the_home_folder_is_the_same_in_every_flag(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    args = read_command(words_of(pasted("--save ~/a --load ~/a", empty_form()))).args
    assert args.save == args.load == "/home/me/a"
    assert "extra" in typing_mistakes(empty_form() | {"extra": "--load $SCRATCH/a"})


def test_a_layout_takes_back_what_a_users_file_sets(tmp_path):
    (tmp_path / "my.yaml").write_text("extends: tiny\nrecompute_granularity: selective\n")
    form = pasted(f"--config {tmp_path}/my.yaml", empty_form())
    args = read_command(words_of(with_layout(form, "", ["--recompute-granularity"]))).args
    assert (args.recompute_granularity, args.num_layers) == (None, 2)


def test_a_layout_replaces_the_forms_and_the_recipes():
    form = empty_form() | {"recipe": "llama3-8b", "context_parallel_size": "2", "data_path": "a"}
    form["extra"] = '{"seed": 7, "recompute_granularity": "selective", "bf16": null}'
    flags = "--tensor-model-parallel-size 1 --decoder-first-pipeline-num-layers 3"
    removed = ["--sequence-parallel", "--recompute-granularity", "--context-parallel-size"]
    args = read_command(words_of(with_layout(form, flags, removed))).args
    assert (args.tensor_model_parallel_size, args.context_parallel_size) == (1, 1)
    assert (args.sequence_parallel, args.recompute_granularity, args.bf16) == (False, None, False)
    assert (args.decoder_first_pipeline_num_layers, args.seed, args.num_layers) == (3, 7, 32)
