import csv
import io
import json

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from megatron_ext.cli import main
from megatron_ext.convert.torch_dist import CheckpointReader
from megatron_ext.errors import UsageError
from megatron_ext.features.ptuning.options import TableOptions
from megatron_ext.features.ptuning.prediction import classifier_of, probabilities
from megatron_ext.features.ptuning.report import measure
from megatron_ext.features.ptuning.rows import Classes, Row, read_rows
from megatron_ext.inference.loading import open_checkpoint
from tests.golden.runs import losses_in
from tests.harness.ranks import dist_url

CLASSES = Classes(["bad", "good"])
CLEAN = [Row("a fine, fine film", 1), Row('"no" way; none', 0), Row("café", 1)]
QUOTED = '"""no"" way; none"'


def read(tmp_path, content, name="rows.csv", classes=CLASSES, **options):
    (tmp_path / name).write_bytes(content.encode())
    return read_rows(str(tmp_path / name), TableOptions(**options), classes)


@pytest.mark.parametrize(
    "content",
    [
        'a fine, fine film\t1\n"no" way; none\t0\ncafé\t1',
        f'\ufefftext,label\r\n"a fine, fine film",good\r\n{QUOTED},bad\r\ncafé,good\r\n',
        f"My reviews;\n;\nText;Label\na fine, fine film;GOOD\n\n{QUOTED};Bad\n;\ncafé; good \n",
        f"Reviews, 2026\nid;label;sentence\n1;1;a fine, fine film\n2;0;{QUOTED}\n3;1.0;café\n",
        f"# By: me\n# On: Monday\ntext;label\na fine, fine film;1\n{QUOTED};0\ncafé;1\n",
        'a fine, fine film\t1.000e+00\n"no" way; none\t0.000e+00\ncafé\t1E+00',
        'good\ta fine, fine film\nbad\t"no" way; none\ngood\tcafé\n',
        "".join(json.dumps({"Text": row.text, "label": row.label}) + "\n\n" for row in CLEAN),
    ],
)
def test_a_file_reads_as_the_clean_one(content, tmp_path):
    assert read(tmp_path, content) == CLEAN


@given(
    st.lists(
        st.tuples(st.text('ab ,;"\n', min_size=1).filter(str.strip), st.integers(0, 1)), min_size=1
    ),
    st.sampled_from(",;"),
)
def test_what_csv_writes_is_read_back(tmp_path_factory, rows, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("text", "label"), *rows])
    found = read(tmp_path_factory.getbasetemp(), text.getvalue())
    assert found == [Row(words.strip(), label) for words, label in rows]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("text,label\n\na,good\nb,so-so\n", "line 4: unknown label 'so-so'"),
        ("a,so-so\nb,good\n", "line 1: unknown label"),
        ("a,good\nb,c,bad\n", "line 2 has more cells"),
        ('a,good\n"b,bad\n', "line 2: its quotes"),
        ("", "has no rows"),
        ("a,0.5\nb,nan\nc,inf\n", "line 3: unknown label 'inf'"),
        ("id,label\n1,good\n2,bad\n", "column 1 holds only numbers"),
        ("a\nb\nc\t1\nd\t0\n", "line 2 needs a text and a label"),
        ("id,tweet,label\n1,a fine film,good\n", "--text-column 2"),
        ("1,a fine film,good\n2,a dull one,bad\n", "--text-column 2"),
        ('"a\nb"\tgood\nc\tso-so\n', "line 3: unknown label"),
    ],
)
def test_a_bad_row_names_its_line(content, expected, tmp_path):
    with pytest.raises(UsageError, match=expected):
        read(tmp_path, content)


def test_only_a_quoted_cell_joins_tab_separated_lines(tmp_path):
    found = read(tmp_path, '"a\nb"\t1\n"c\t0\nd"\t1\n')
    assert found == [Row("a\nb", 1), Row('"c', 0), Row('d"', 1)]


def test_a_quoted_cell_can_hold_a_tab(tmp_path):
    assert read(tmp_path, '"a\tb"\t1\nc\t0\n') == [Row("a\tb", 1), Row("c", 0)]


def test_a_row_that_is_taken_for_a_title_is_named(tmp_path, capsys):
    assert read(tmp_path, "no label\t\na\t1\nb\t0\n") == [Row("a", 1), Row("b", 0)]
    assert "line 1: left out 'no label'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content",
    [
        'My reviews\n""\ntext\n"fine, warm"\ndull\n',
        'sep=,\ntext\n"fine, warm"\ndull\n',
        'text,\n"fine, warm",\ndull,\n',
    ],
)
def test_a_single_column_has_only_its_texts(content, tmp_path):
    assert read(tmp_path, content, classes=None) == [Row("fine, warm"), Row("dull")]


def test_a_lone_header_is_no_title(tmp_path):
    with pytest.raises(UsageError, match="line 2 has more cells"):
        read(tmp_path, "text\nwell made, but dull\nvery slow, yet fine\n", classes=None)


def test_the_measures():
    found = measure("abc", [0, 0, 0, 1, 1], [0, 0, 1, 1, 0])
    assert found["accuracy"] == 0.6 and found["confusion"][0] == [2, 1, 0]
    assert found["f1"] == pytest.approx({"a": 2 / 3, "b": 1 / 2, "c": 0})


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    path = tmp_path_factory.mktemp("task") / "rows.tsv"
    path.write_text(
        "".join(
            f"{letter * size}\t{label}\n"
            for size in (2, 3, 4)
            for label, letter in enumerate("xyz")
        )
    )
    return f"--train-file {path} --valid-file {path} --classes ab ac b --micro-batch-size 4"


def ptune(flags):
    main(f"ptune {flags} --dist-url {dist_url()}".split())


@pytest.mark.parametrize("case", ["gpt2", "llama"])
@pytest.mark.slow
def test_scores_are_transformers_likelihoods_of_the_words(case, imported, task, tmp_path):
    source, base = imported(case)
    template = "--template @{text}@@is --pseudo-token @"
    ptune(f"--load {base} --save {tmp_path} {task} {template} --train-epochs 1")
    assert all("prompt_enc" in name for name in CheckpointReader(tmp_path / "iter_0000003").shapes)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source)
    encode = transformers.AutoTokenizer.from_pretrained(source).encode
    with open_checkpoint(tmp_path) as model, torch.no_grad():
        classifier, virtual = classifier_of(model), model.gpt.prompt_encoder()
        ours = classifier.scores(model.gpt, classifier.encode(["one", "another"], []))
    for text, scores in zip([" one", " another"], ours, strict=True):
        for word, score in zip([" ab", " ac", " b"], scores, strict=True):
            pieces = (
                theirs.get_input_embeddings()(torch.tensor(encode(t))) for t in (text, f"is{word}")
            )
            inputs = torch.cat([virtual[:1], next(pieces), virtual[1:], next(pieces)])
            logits = theirs(inputs_embeds=inputs[None]).logits[0, -len(word) - 1 : -1, :257]
            expected = logits.log_softmax(dim=1)[range(len(word)), encode(word)].sum()
            assert float(score) == pytest.approx(expected.item(), abs=1e-3)


@pytest.mark.slow
def test_it_learns_keeps_the_best_and_classifies(imported, task, tmp_path, capsys, refusal):
    base = imported("gpt2")[1]
    more = "--train-language-model --lr 2e-2 --train-iters 60 --eval-interval 20"
    ptune(f"--load {base} --save {tmp_path} {task} {more} --sample-sentences zzz")
    output = capsys.readouterr().out
    assert "accuracy 100.0% on 9 texts" in output and "%): zzz" in output
    assert json.loads((tmp_path / "report.json").read_text())["valid"]["confusion"][2] == [0, 0, 3]
    main(f"classify --load {tmp_path} --text xx yyy zz".split())
    assert capsys.readouterr().out == "ab\nac\nb\n"

    table = tmp_path / "labelled.csv"
    table.write_text("text,label,truth\nxx,ab,ab\nyyy,b,ac\nzz,ab,b\nzzzz,ac,ab\n")
    for column, accuracy in (("", 0.25), ("--label-column truth", 0.75)):
        main(f"classify --load {tmp_path} --input {table} --score --json {column}".split())
        assert json.loads(capsys.readouterr().out)["accuracy"] == accuracy

    table.write_text("tweet\nxx\nzz\n")
    assert "--header-line 1" in refusal(f"classify --load {tmp_path} --input {table}")
    main(f"classify --load {tmp_path} --input {table} --header-line 1".split())
    assert capsys.readouterr().out == "ab\nb\n"

    with open_checkpoint(tmp_path) as model, pytest.raises(UsageError, match="not finite"):
        model.gpt.decoder.final_layernorm.weight.data.fill_(torch.nan)
        probabilities(model, classifier_of(model), ["xx"])

    assert "not a classifier" in refusal(f"classify --load {base} --text a")
    assert "cannot see tokens after" in refusal(
        f"ptune --load {base} --save s {task} --template 3 3 3"
    )


def test_the_recipe_on_two_ranks(imported, tmp_path, ranks):
    (path := tmp_path / "rows.tsv").write_text("x\t0\ny\t1\n" * 4)
    files = f"--train-file {path} --test-file {path} --save {tmp_path}/run --micro-batch-size 2"
    ranks.run(2, ptune, f"--config ptune-sentiment --load {imported('gpt2')[1]} {files}")
    assert json.loads((tmp_path / "run/report.json").read_text())["test"]["texts"] == 8


@pytest.mark.parametrize(("layers", "dropout"), [(3, 0), (1, 0.5)])
@pytest.mark.slow
def test_limits_on_rows_and_the_shape_of_the_encoder(layers, dropout, imported, tmp_path):
    """All rows are alike and nothing is learnt, so only dropout can change the loss."""
    path = tmp_path / "rows.tsv"
    path.write_text("x\t0\n" * 12)
    ptune(
        f"""
        --load {imported("gpt2")[1]} --save {tmp_path}/run --classes a b --micro-batch-size 2
        --train-file {path} --valid-file {path} --test-file {path} --train-epochs 1 --lr 1e-12
        --max-train-samples 6 --max-valid-samples 5 --max-test-samples 7 --log-interval 1
        --prompt-encoder-layers {layers} --prompt-encoder-dropout {dropout}
        """
    )
    report = json.loads((tmp_path / "run/report.json").read_text())
    assert (report["valid"]["texts"], report["test"]["texts"]) == (5, 7)

    losses = list(losses_in(tmp_path / "run/metrics.jsonl").values())
    assert len(losses) == 3
    assert (max(losses) - min(losses) > 1e-5) == bool(dropout)

    names = CheckpointReader(tmp_path / "run/iter_0000003").shapes
    directions = [name for name in names if ".lstm.weight_ih_" in name]
    assert len(directions) == 2 * layers


@pytest.mark.slow
def test_it_is_checked_planned_and_rehearsed_like_any_task(imported, task, tmp_path):
    from megatron_ext.preflight.check import check
    from megatron_ext.preflight.planning.plan import plan
    from megatron_ext.preflight.rehearse import rehearse

    source, base = imported("gpt2")
    model = f"--task ptune --load {base}"
    flags = f"{model} {task} --save {tmp_path}/out"
    assert check(flags.split()).errors == []
    assert "unknown label" in check(f"{flags} --classes 5=a 6=b".split()).errors[0]

    width = transformers.AutoConfig.from_pretrained(source).hidden_size
    lstm = torch.nn.LSTM(width, width // 2, 2, bidirectional=True)
    encoder = 6 * width + sum(each.numel() for each in lstm.parameters()) + 2 * (width + 1) * width
    assert plan(model.split())[0]["trained_parameters"] == encoder

    report, _ = rehearse(flags.split())
    assert report.failure is None and report.done == ["base", "train and save", "resume"]
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_its_recipe_and_its_saved_config_name_the_task(imported, task, tmp_path, capsys):
    start = f"--load {imported('gpt2')[1]} --dist-url {dist_url()}"
    main(f"train --config ptune-sentiment {start} {task} --save {tmp_path}/a".split())
    main(f"train --config {tmp_path}/a/config.yaml {start} --save {tmp_path}/b".split())
    assert losses_in(tmp_path / "a/metrics.jsonl") == losses_in(tmp_path / "b/metrics.jsonl") != {}
    assert capsys.readouterr().out.count("%): two hours") == 2


@pytest.mark.slow
def test_a_finished_jobs_command_reports_again(imported, task, tmp_path):
    flags = f"{task} --load {imported('gpt2')[1]} --train-iters 2 --no-compile --save {tmp_path}"
    ptune(f"{flags} --auto-resume")
    report = (tmp_path / "report.json").read_text()
    ptune(f"{flags} --auto-resume")
    assert (tmp_path / "report.json").read_text() == report
