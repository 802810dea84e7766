"""What Check finds for a form, on a laptop, on a GPU machine and for a cluster."""

import pickle
import shlex
import subprocess

import pytest

from megatron_ext.arguments.parsing import read_command
from megatron_ext.cli import main
from megatron_ext.ui.setup import findings, plan_picture, scripts
from megatron_ext.ui.setup.fields import SHARDING, empty_form
from megatron_ext.ui.setup.filling import with_call, with_layout
from megatron_ext.ui.setup.host import Host
from megatron_ext.ui.setup.judging import judge, search_layouts
from megatron_ext.ui.setup.pasting import training_call
from megatron_ext.ui.texts import Translator
from tests.features.small_chat import save_chat_model
from tests.harness.ranks import dist_url

LAPTOP = Host(0, False, 0, 2, 16)
WITH_TE = Host(8, True, 40, 64, 512, has_bf16=True)
WITHOUT_TE = Host(8, False, 40, 64, 512)
CLUSTER = {"target": "cluster", "skip_files": True, "recipe": "llama3-8b", "data_path": "corpus"}
NASTY = "a b'; touch $HOME/x #\n$(id)"


@pytest.fixture
def checked(tmp_path):
    def check(host=LAPTOP, **values):
        form = empty_form() | values
        verdict = judge(form, host, tmp_path / "run" if form["target"] == "here" else None)
        verdict = pickle.loads(pickle.dumps(verdict))  # As it comes from the checker.
        verdict.marks = dict(findings.marks_of(verdict, form, Translator()))
        return verdict

    return check


def test_a_run_saves_as_it_goes_unless_told_how(checked, tmp_path):
    def saving(**values):
        args = read_command(checked(**values).words).args
        return args.save, args.save_interval, args.keep_last_checkpoints

    own = str(tmp_path / "run/checkpoints")
    assert saving(train_iters="21") == (own, 5, 2)
    assert saving(train_iters="9000", save=f"{tmp_path}/b") == (f"{tmp_path}/b", 500, 2)
    assert saving(save_interval="7") == (own, 7, None)
    assert saving(eval_interval="3", extra="--keep-best-checkpoints 1") == (own, 3, None)
    assert list(tmp_path.iterdir()) == []


def test_what_start_adds_is_judged_too(checked):
    """FSDP's stages can train, and cannot be saved."""
    layout = {"sharding": "zero3", "pipeline_model_parallel_size": "2", "device": "cpu"}
    assert checked(**layout, target="cluster").errors == []
    assert checked(**layout).errors != []


def test_a_gpu_machine_is_judged_with_the_kernels_that_it_has(checked):
    verdict = checked(WITH_TE, sharding="zero1_offload", extra="--bf16")
    assert verdict.is_ok and "--device=cpu" not in verdict.words
    assert (verdict.plan["kernels"], verdict.plan["usable_bytes"]) == (
        "transformer_engine",
        36 * 2**30,
    )
    assert checked(WITHOUT_TE).plan["kernels"] == "torch"
    refused = checked(WITHOUT_TE, sharding="zero1_offload", extra="--bf16")
    assert "Transformer Engine" in refused.marks["sharding"]
    assert "8 processes, not 16" in checked(WITH_TE, world_size="16").marks["world_size"]


def detected():
    return Host.detect()


def trained(words):
    main(["train", *words, f"--dist-url={dist_url()}"])


def test_what_check_passes_on_a_gpu_machine_trains_there(te_ranks, checked, tmp_path):
    (host,) = te_ranks.run(1, detected)
    assert (host.gpus, host.has_transformer_engine, host.has_bf16) == (8, True, True)
    verdict = checked(host, train_iters="2", extra="--num-workers 0")
    assert verdict.is_ok and not verdict.on_cpu
    te_ranks.run(1, trained, verdict.words)
    assert (
        "transformer_engine"
        in (tmp_path / "run/checkpoints/iter_0000002/run_config.yaml").read_text()
    )


def test_a_broken_driver_does_not_become_a_run_on_the_cpu(checked):
    broken = Host(0, False, 0, 2, 16, unusable_gpus="too old")
    assert "too old" in checked(broken).marks["device"]
    assert checked(broken, device="cpu").is_ok


def test_a_checkpoint_is_tuned_in_bf16_on_a_gpu_and_its_folder_is_not_taken(checked, tmp_path):
    save_chat_model(tmp_path / "model")
    main(["import-hf", f"{tmp_path}/model", base := f"{tmp_path}/base"])
    (tmp_path / "chats.jsonl").write_text('{"prompt": "a cat", "completion": "sat"}\n' * 40)
    values = {"source": "checkpoint", "pretrained_checkpoint": base, "task": "sft", "lora": True}
    values["data_path"] = f"{tmp_path}/chats.jsonl"
    on_cpu, on_gpu = checked(**values), checked(WITH_TE, **values)
    assert on_cpu.is_ok and on_gpu.is_ok and on_gpu.plan and "--lr 0.0002" in on_cpu.notices[0]
    assert "--bf16" in on_gpu.words and "--bf16" not in on_cpu.words
    assert "another run's checkpoints" in checked(save=base).marks["save"]


def test_a_job_without_a_plan_is_not_called_sound(checked):
    verdict = checked(**CLUSTER, tokenizer_model="/on/the/cluster")
    shown = findings.show(verdict, [], Translator())
    assert "No errors" not in shown and "not been checked" in shown and "--vocab-size" in shown


def test_tiny_on_a_text_asks_for_a_tokenizer_and_takes_one(checked, tmp_path):
    (tmp_path / "my text.txt").write_text("the cat sat on a mat\n" * 400)
    save_chat_model(tmp_path / "model")
    data = {"data_path": f"{tmp_path}/my text.txt"}
    assert list(checked(**data).marks) == ["tokenizer_model"]
    assert checked(**data, tokenizer_model=f"{tmp_path}/model").is_ok


def test_a_task_that_keeps_its_best_checkpoint_keeps_its_interval(checked, tmp_path):
    save_chat_model(tmp_path / "model")
    main(["import-hf", f"{tmp_path}/model", f"{tmp_path}/base"])
    (rows := tmp_path / "rows.tsv").write_text("a mat\t0\none log\t1\n" * 16)
    extra = f"--task ptune --load {tmp_path}/base --train-file {rows} --valid-file {rows}"
    assert checked(source="flags", extra=f"{extra} --classes cat dog --micro-batch-size 4").is_ok


def test_the_pages_own_command_can_be_pasted_for_another_run(checked):
    call = training_call(scripts.command_line(checked(lr="0.5")))
    form = with_call(empty_form(), call)
    assert (form["lr"], form["save"]) == ("0.5", "") and checked(**form).is_ok


def test_tuning_random_weights_is_warned_of(checked):
    assert "random weights" in checked(**CLUSTER, task="sft").notices[0]


@pytest.mark.parametrize(
    ("values", "field", "message"),
    [
        ({"data_path": "no such's file"}, "data_path", "no such's file"),
        ({"global_batch_size": "7"}, "global_batch_size", "7"),
        ({"extra": "--lrr 3"}, "extra", "Did you mean --lr?"),
        ({"extra": "--help"}, "extra", "for the command line"),
        ({"extra": "--metrics-file a"}, "extra", "the page starts"),
        ({"source": "hf_model"}, "hf_model", "name the model"),
        ({"device": "cuda"}, "device", "no GPU"),
        ({"leave_out": "--swigul"}, "leave_out", "unknown flag"),
        ({"gpu_memory": "1MB"}, None, "does not fit"),
    ],
)
def test_an_error_finds_its_field(values, field, message, checked):
    verdict = checked(**values)
    assert not verdict.is_ok and message in verdict.marks[field]


@pytest.mark.parametrize("preset", SHARDING)
def test_each_sharding_preset_passes_the_check_or_says_why_not(preset, checked):
    verdict = checked(**CLUSTER, sharding=preset, world_size="8")
    if preset in ("zero2_offload", "zero3_offload"):
        assert "cannot copy FSDP's sharded gradients" in verdict.marks["sharding"]
        return
    assert verdict.errors == []
    assert ("use-distributed-optimizer" in verdict.config) == (preset != "zero0")


def test_a_layout_that_is_applied_is_the_one_that_was_planned(checked):
    """The form's own layout is invalid, and the recipe has sequence parallelism."""
    values = CLUSTER | {"world_size": "12", "tensor_model_parallel_size": "5"}
    values |= {"global_batch_size": "24", "gpu_memory": "40"}
    before = checked(**values)
    layouts = search_layouts(before)
    assert before.errors and len(layouts) == 5
    for layout in layouts[::2]:
        after = checked(**with_layout(empty_form() | values, layout["flags"], layout["remove"]))
        assert after.is_ok and after.memory["peak"] == layout["peak"]
        assert after.plan["time"]["seconds_per_step"] == pytest.approx(layout["seconds_per_step"])


def test_the_plans_notes_are_kept_in_both_languages(checked):
    extra = "--cuda-graph-impl local --hybrid-layer-pattern M- --mamba-num-groups 2"
    verdict = checked(target="cluster", extra=extra, optimizer="lion")
    english, chinese = (
        plan_picture.show(verdict, False, Translator(each)) for each in ("en", "zh")
    )
    assert english.count(" planned ") == 3 == chinese.count("规划")
    assert " planned " not in chinese


def test_pairs_are_previewed_with_both_answers(checked, tmp_path):
    save_chat_model(tmp_path / "model")
    (tmp_path / "pairs.jsonl").write_text(
        '{"prompt": "a", "chosen": "cat", "rejected": "dog"}\n' * 8
    )
    start = {"source": "hf_model", "hf_model": f"{tmp_path}/model", "global_batch_size": "2"}
    verdict = checked(**start, task="dpo", data_path=f"{tmp_path}/pairs.jsonl")
    trained = [[text for text, counts in row.stretches if counts] for row in verdict.rows[:2]]
    assert trained == [[" cat<turn>"], [" dog<turn>"]] and verdict.plan


def test_text_stays_text_in_what_is_copied(checked):
    verdict = checked(**CLUSTER, extra=shlex.join(["--save", NASTY]), world_size="16")
    for script in (scripts.command_line(verdict), scripts.slurm_script(verdict)):
        stand_ins = 'srun() { printf "%s\\0" "$@"; }; torchrun() { srun "$@"; }\n'
        output = subprocess.run(["bash", "-c", stand_ins + script], capture_output=True, text=True)
        assert NASTY in output.stdout.split("\0")
