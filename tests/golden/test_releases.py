"""What each release stored still opens, and its flags still mean what they meant."""

import json
import shutil
import tarfile
from contextlib import chdir
from pathlib import Path

import pytest

from megatron_ext.cli import main
from megatron_ext.data.corpus import Corpus
from megatron_ext.ui.run_status import status_of
from megatron_ext.ui.runs import find_runs
from tests.golden import runs
from tests.harness.runs import attempt

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/files.tar.xz"))


@pytest.fixture(scope="module", params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def expected(release):
    return json.loads((release / "expected.json").read_text())


@pytest.fixture
def files(release, tmp_path, monkeypatch):
    """A copy of the release's files, as the working folder."""
    with tarfile.open(release / "files.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_in(folder, words):
    with chdir(folder):
        runs.run_command(words)


def printed(words, capsys):
    capsys.readouterr()
    main(words.split())
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize("name", runs.RUNS)
def test_a_checkpoint_goes_on_to_its_next_losses(name, files, expected, request):
    run = runs.RUNS[name]
    pool = request.getfixturevalue("te_ranks" if run.on_te else "ranks")
    moved = "--base-checkpoint plain" if name in ("lora", "ptune") else ""
    pool.run(run.processes, run_in, files, f"{run.command} --save {name} --load {name} {moved}")
    # The file has the release's own first steps, and now the others.
    losses = runs.losses_in(files / name / "metrics.jsonl")
    assert losses == pytest.approx(expected["losses"][name], abs=1e-4)
    assert (files / name / "metrics.jsonl").read_text().count('"event": "train"') == runs.LAST_STEP


@pytest.mark.parametrize(
    ("name", "impl", "is_refused"),
    [
        ("plain", "transformer_engine", False),
        ("sharded", "transformer_engine", True),
        ("sharded-local", "transformer_engine", True),
        ("sharded-te", "torch", True),
    ],
)
def test_other_kernels_go_on_from_it_or_refuse(name, impl, is_refused, files, expected, te_ranks):
    command = f"{runs.RUNS[name].command} --load {name} --save next --transformer-impl {impl}"
    steps = ["3", "4", "5"]
    if is_refused:
        assert "in the order of" in te_ranks.run(1, attempt, run_in, files, command)[0]
        command, steps = f"{command} --no-load-optim", ["3"]  # The weights alone still load.
    te_ranks.run(1, run_in, files, command)
    losses = runs.losses_in(files / "next/metrics.jsonl")
    for step in steps:
        assert losses[step] == pytest.approx(expected["losses"][name][step], abs=1e-4)


def test_an_average_goes_on_as_an_unbroken_one(files, ranks, capsys):
    command = runs.RUNS["ema"].command
    ranks.run(2, run_in, files, f"{command} --save ema --load ema")
    ranks.run(2, run_in, files, f"{command} --save unbroken")
    evaluate = f"evaluate --json --data-path {runs.CORPUS} --max-tokens 64 --use-ema --load"
    resumed, unbroken = (
        printed(f"{evaluate} {run}", capsys)["loss"] for run in ("ema", "unbroken")
    )
    assert resumed == pytest.approx(unbroken, abs=1e-4)


@pytest.mark.slow
def test_models_evaluate_and_classify_as_they_did(files, expected, capsys):
    evaluate = f"evaluate --json --data-path {runs.CORPUS} --max-tokens 64 --seq-length 16 --load"
    moved = {
        "lora": "--base-checkpoint plain",
        "retro": f"--retro-project-dir project {runs.TOKENIZER}",
    }
    config = files / "project/config.json"  # It names its embedder by an absolute path.
    config.write_text(config.read_text().replace(str(runs.WORKSPACE), str(files)))
    for model, loss in expected["evaluate"].items():
        found = printed(f"{evaluate} {model} {moved.get(model, '')}", capsys)
        assert found["loss"] == pytest.approx(loss, abs=1e-4), model
    found = printed("classify --load ptune --base-checkpoint plain --json --text 17", capsys)
    assert found["probabilities"] == pytest.approx(expected["classify"], abs=1e-4)


def test_a_student_learns_from_the_teachers_folder(files, expected):
    runs.run_command(f"{runs.STUDENT.command} --save student")
    losses = runs.losses_in("student/metrics.jsonl", "total loss")
    assert losses == pytest.approx(expected["student"], abs=1e-4)


def test_an_exported_adapter_loads(files, expected, capsys):
    start = "--pretrained-checkpoint plain --lora-load adapter --lr 0 --train-iters 1"
    runs.run_command(f"{runs.PLAIN} {start} --save again")
    evaluate = f"evaluate --json --data-path {runs.CORPUS} --max-tokens 64 --load again"
    assert printed(evaluate, capsys)["loss"] == pytest.approx(
        expected["evaluate"]["lora"], abs=1e-4
    )


def test_a_saved_config_repeats_its_run(files, expected):
    shutil.move("plain", "released")
    runs.run_command("train --config released/config.yaml --exit-interval 9")
    assert runs.losses_in("plain/metrics.jsonl") == pytest.approx(
        expected["losses"]["plain"], abs=1e-4
    )


def test_a_corpus_has_its_texts_and_its_record(files):
    from tokenizers import Tokenizer

    corpus = Corpus(runs.CORPUS)
    texts = [json.loads(line)["text"] for line in Path("corpus.jsonl").read_text().splitlines()]
    decoder = Tokenizer.from_file("tokenizer/tokenizer.json")
    decoded = decoder.decode(corpus.mapped().tolist(), skip_special_tokens=False)
    assert decoded == "".join(f" {text}<eos>" for text in texts)
    assert corpus.metadata.tokenizer_type == "HuggingFaceTokenizer"


def test_the_page_shows_its_run(files, expected):
    (run,) = find_runs(files / "page").values()
    status = status_of(run)
    assert (status.state, status.step, status.steps) == ("finished", 5, 5)
    assert run.record().save.endswith("checkpoints")
    assert runs.page_losses(run) == expected["page"]


def released_flags(release):
    commands = {}
    for line in map(json.loads, (release / "flags.jsonl").read_text().splitlines()):
        flags = commands.setdefault(line.pop("command"), {})
        if "extends" in line:
            flags |= commands[line["extends"]]
        else:
            flags[line.pop("flag")] = line
    return commands


def test_each_command_keeps_its_flags_and_their_defaults(release):
    for command, released in released_flags(release).items():
        today = runs.flags_of(command)
        for flag, was in released.items():
            now = dict(today[flag])
            # Choices may be added.
            assert set(was.get("choices", [])) <= set(now.pop("choices", was.get("choices", [])))
            assert now == {fact: was[fact] for fact in was if fact != "choices"}, (command, flag)
        new = today.keys() - released.keys()
        assert not [flag for flag in new if today[flag].get("required")], command
