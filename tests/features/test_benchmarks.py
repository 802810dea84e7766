"""Our scores against those of lm-eval's own `hf` model."""

import contextlib
import io
import json
import shlex
from unittest import mock

import pytest

from megatron_ext.cli import main
from tests.features.small_chat import TASKS, WORDS, scores_by_lm_eval
from tests.harness.checking import judged
from tests.harness.ranks import dist_url
from tests.harness.runs import attempt
from tests.harness.tuning import tune


def evaluated(flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(shlex.split(f"evaluate --json --dist-url {dist_url()} {flags}"))
    return json.loads(output.getvalue() or "null")


def scores(flags):
    result = evaluated(flags)
    return result and {name: found["value"] for name, found in result["scores"].items()}


def by_transformers(task_folder, source, more="", **settings):
    arguments = f"pretrained={source},dtype=float32{more}"
    return scores_by_lm_eval(task_folder, "hf", arguments, device="cpu", **settings)


@pytest.fixture(scope="module")
def all_tasks(task_folder):
    return f"--tasks {','.join(TASKS)} --task-path {task_folder}"


@pytest.fixture(scope="module")
def plain(chat_model, task_folder):
    return by_transformers(task_folder, chat_model[0])


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("\n".join(" ".join(WORDS[line % 7 :]) for line in range(200)))
    return path


def test_each_kind_of_task_scores_as_in_lm_eval(chat_model, all_tasks, plain, text):
    result = evaluated(f"--load {chat_model[1]} {all_tasks} --text {text} --max-tokens 20")
    assert len(plain) == 7 and result["tokens"] == 20
    assert {name: each["value"] for name, each in result["scores"].items()} == pytest.approx(
        plain, rel=1e-4
    )
    accuracy = result["scores"]["choice/acc"]
    variance = accuracy["value"] * (1 - accuracy["value"]) / 6
    assert accuracy["stderr"] == pytest.approx(variance**0.5)


@pytest.mark.parametrize("is_chat", [False, True])
def test_examples_chats_and_cuts_are_lm_evals(chat_model, task_folder, all_tasks, is_chat, capsys):
    length = 96 if is_chat else 24
    settings = {"num_fewshot": 2, "limit": 5, "system_instruction": "a dog"}
    expected = by_transformers(
        task_folder, chat_model[0], f",max_length={length}", apply_chat_template=is_chat, **settings
    )
    flags = f"--num-fewshot 2 --task-limit 5 --system-instruction 'a dog' --seq-length {length}"
    flags += " --apply-chat-template" if is_chat else " --batch-size 3"
    assert scores(f"--load {chat_model[1]} {all_tasks} {flags}") == pytest.approx(
        expected, rel=1e-4
    )
    notes = capsys.readouterr().err
    assert "rolling takes no solved examples" in notes
    assert ("lose their start" in notes) == (not is_chat)


def test_the_layout_and_the_kernels_change_no_score(chat_model, all_tasks, plain, ranks, te_ranks):
    flags = f"--load {chat_model[1]} {all_tasks} --tensor-model-parallel-size 2"
    first, *others = ranks.run(4, scores, flags)
    assert first == pytest.approx(plain, rel=1e-4) and others == [None] * 3
    (on_te,) = te_ranks.run(1, scores, f"--load {chat_model[1]} {all_tasks}")
    assert on_te == pytest.approx(plain, rel=1e-4)


def test_a_score_drives_retention_and_patience(chat_model, task_folder, text, tmp_path):
    data = f"--data-path {text} --split 80,20,0 --eval-iters 1 --eval-interval 1 --lora-rank 2"
    tasks = f"--tasks {task_folder}/choice.yaml {task_folder}/writing.yaml --num-fewshot 1"
    run = f"{data} --hidden-dropout 0.1 --train-iters 8 --lr 0.1"
    judging = "--validation-metric writing/checksum --patience 2 --keep-best-checkpoints 1"
    saving = f"--save {tmp_path} --save-interval 1 --task-batch-size 2"
    record = tune(chat_model[1], run, tasks, judging, saving)

    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    by_step = {line["step"]: line for line in lines if line.get("event") == "validation"}
    best = max(by_step, key=lambda step: by_step[step]["writing/checksum"])
    assert max(by_step) == min(best + 2, 8)
    assert {path.name for path in tmp_path.glob("iter_*")} == {
        f"iter_{step:07}" for step in (best, max(by_step))
    }
    again = scores(f"--load {tmp_path} --ckpt-step {best} {tasks}")
    assert again == pytest.approx({name: by_step[best][name] for name in again}, rel=1e-3)
    assert record.losses == tune(chat_model[1], run).losses[: max(by_step)]


def test_a_run_that_could_not_score_is_refused(chat_model, task_folder, text):
    for flags, words in {
        "--pipeline-model-parallel-size 2 --world-size 2": "evaluate --tasks scores the run's",
        "--bf16 --fp8-format hybrid": "--tasks on Transformer Engine",
        "--eval-iters 0": "--tasks runs at each validation",
    }.items():
        assert words in " ".join(judged(f"--tasks hellaswag {flags}").errors)
    run = f"--data-path {text} --eval-iters 1 --tasks {task_folder}/choice.yaml"
    assert "no validation data" in attempt(tune, chat_model[1], run)
    misspelt = "--split 8,2,0 --eval-interval 1 --patience 1 --validation-metric choice/accuracy"
    assert "choose from choice/acc, " in attempt(tune, chat_model[1], run, misspelt)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (("do_sample: false", "typical_p: 0.5"), "has typical_p, which is not supported"),
        (("{{question}}", "{{questoin}}"), "'questoin' is undefined"),
        (("rows.jsonl", "gone.jsonl"), "gone.jsonl"),
        (("test_split", "unsafe_code: true\ntest_split"), "--confirm-run-unsafe-code allows"),
    ],
)
def test_a_faulty_task_shows_before_the_model_is_loaded(task_folder, refusal, change, words):
    path = task_folder / "faulty.yml"
    path.write_text((task_folder / "writing.yaml").read_text().replace(*change))
    assert words in refusal(f"evaluate --load nowhere --tasks {path}")
    if "unsafe" in words:
        assert "nowhere" in refusal(f"evaluate --load nowhere --tasks {path} {words.split()[0]}")
    path.unlink()


def test_a_fault_in_a_late_example_shows_before_the_first_step(
    chat_model, task_folder, text, tmp_path, refusal, capsys
):
    rows = (task_folder / "rows.jsonl").read_text()
    task = (task_folder / "choice.yaml").read_text().replace(str(task_folder), str(tmp_path))
    (tmp_path / "a.yaml").write_text(task.replace(", {metric: brier_score}", ""))
    run = f"--data-path {text} --split 8,2,0 --eval-iters 1 --tasks {tmp_path}/a.yaml"
    (tmp_path / "rows.jsonl").write_text(rows + '\n{"question": "a", "label": 0}')
    assert "one of its examples" in refusal(
        f"evaluate --load {chat_model[1]} --tasks {tmp_path}/a.yaml"
    )
    assert "one of its examples" in attempt(tune, chat_model[1], run, f"--save {tmp_path}/run")
    assert not any(tmp_path.glob("run/iter_*"))

    (tmp_path / "rows.jsonl").write_text(rows.replace('"label": 2', '"label": 3'))
    run += f" --save {tmp_path}/run --load {tmp_path}/run --validation-metric choice/acc"
    tune(chat_model[1], run)
    assert "lm-eval warns: Label index" in capsys.readouterr().err
    tune(chat_model[1], run, "--task-limit 1")
    assert "--task-limit has changed" in capsys.readouterr().err


def test_the_batch_size_reaches_the_scoring(chat_model, task_folder, text):
    from megatron_ext.features.benchmarks import harness_model

    tasks = f"--tasks {task_folder}/choice.yaml"
    run = f"--data-path {text} --split 8,2,0 --eval-iters 1 --train-iters 1 {tasks}"
    scoring = mock.Mock(wraps=harness_model.score_continuations)
    with mock.patch.object(harness_model, "score_continuations", scoring):
        tune(chat_model[1], run, "--task-batch-size 3")
        scores(f"--load {chat_model[1]} {tasks} --batch-size 5")
    assert {call.args[2] for call in scoring.call_args_list} == {3, 5}


def test_a_group_can_be_given_as_its_file(chat_model, task_folder, plain, tmp_path, monkeypatch):
    from megatron_ext.features.benchmarks import suite

    manager = suite.TaskManager  # Listing the harness's own tasks takes long.
    monkeypatch.setattr(
        suite, "TaskManager", lambda **k: manager(**k | {"include_defaults": False})
    )
    group = "group: both\ntask: [choice, last_word]\naggregate_metric_list: [{metric: acc}]"
    (tmp_path / "group.yaml").write_text(group)
    found = scores(
        f"--load {chat_model[1]} --tasks {tmp_path}/group.yaml --task-path {task_folder}"
    )
    assert found["both/acc"] == pytest.approx((plain["choice/acc"] + plain["last_word/acc"]) / 2)


def test_flags_that_would_do_nothing_are_refused(refusal):
    assert "--num-fewshot needs --tasks" in refusal("evaluate --load a --num-fewshot 2")
    assert "--max-tokens needs --text" in refusal("evaluate --load a --tasks b --max-tokens 2")
    assert "b.yaml does not exist" in refusal("evaluate --load a --tasks b.yaml")
    assert "c is not a folder" in refusal("evaluate --load a --tasks b --include-path c")
