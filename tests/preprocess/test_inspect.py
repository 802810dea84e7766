import json
import shutil
from pathlib import Path

import pytest

from megatron_ext.cli import main
from tests.data.samples import END, TEXTS, hugging_face, preprocess, sequences_in, write_jsonl
from tests.harness.corpora import write_documents


@pytest.fixture
def inspect(capsys):
    def run(words):
        capsys.readouterr()
        main(["inspect", *words.split()])
        return capsys.readouterr()

    return run


def test_sizes_and_ids_of_another_tools_corpus(tmp_path, inspect):
    prefix = write_documents(tmp_path / "a", [[1, 2, 3], [], [4], [5] * 8, [6, 7]])
    lines = [
        " ".join(line.split()) for line in inspect(f"{prefix} --sample-tokens 2").out.split("\n")
    ]
    assert lines[1:-1] == [
        "documents 5",
        "sequences 4",
        "tokens 14 (uint16)",
        "lengths shortest 0, median 2, mean 2.8, 99th percentile 8, longest 8",
        "tokenizer not recorded",
        "document 0 1 2 ...",
        "document 2 4",
        "document 4 6 7",
    ]


def test_the_record_decodes_the_sample(clean, bpe, inspect):
    shown = inspect(f"{clean}.bin {clean}.idx {clean}.meta.json --sample-tokens 999").out
    assert shown.count(f"HuggingFaceTokenizer from {bpe}") == 1
    assert TEXTS[-1].replace("\t", "\\t") + END in shown


def test_flags_decode_a_corpus_without_a_record(clean, bpe, tmp_path, inspect):
    prefix = write_documents(tmp_path / "a", [sequences_in(clean)[0], [60000]])
    shown = inspect(f"{prefix} {hugging_face(bpe)}").out
    assert TEXTS[0][:12] in shown and "60000" in shown


def test_control_characters_are_escaped(flags, tmp_path, inspect):
    path = write_jsonl(tmp_path / "a.jsonl", ["\x1b[2J\x07\x9b\u202e\r\n你"])
    shown = inspect(preprocess(path, tmp_path / "a", flags)).out
    assert r"\x1b[2J\x07\x9b\u202e\r\n你" in shown and shown.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_model": "someone/never-downloaded"},
        {"tokenizer_model": "/moved/\x1b[2J"},
        {"trust_remote_code": "yes"},
    ],
)
def test_a_record_is_not_trusted(files, source, flags, tmp_path, inspect, monkeypatch):
    prefix = preprocess(source, tmp_path / "a", flags)
    record = Path(f"{prefix}.meta.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"tokenizer_files": files}))
    monkeypatch.setattr("megatron_ext.cli.inspect._load", pytest.fail)
    shown = inspect(prefix)
    assert "shown as ids" in shown.err and "\x1b" not in shown.out + shown.err


def test_a_tokenizer_that_has_changed_is_not_used(source, bpe, flags, tmp_path, inspect):
    folder = shutil.copytree(bpe, tmp_path / "tokenizer")
    prefix = preprocess(source, tmp_path / "a", flags, hugging_face(folder))
    main(f"train-tokenizer --input {source} --output {folder} --vocab-size 270 --overwrite".split())
    assert "files have changed" in inspect(prefix).err
    assert "another tokenizer" in inspect(f"{prefix} {hugging_face(folder)}").err


def test_mistakes(clean, refusal):
    assert "PREFIX" in refusal("inspect")
    assert f"Did you mean {clean}?" in refusal(f"inspect {clean.removesuffix('_text_document')}")
