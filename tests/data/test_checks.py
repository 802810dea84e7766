"""What is caught before a model is built."""

import json
import os
import re
from pathlib import Path

import pytest

from megatron_ext.cli import main
from megatron_ext.preflight.check import check
from tests.data.samples import hugging_face, preprocess, sequences_in
from tests.harness.corpora import write_corpus, write_documents
from tests.harness.runs import TINY


def findings(*flags, base=TINY):
    return check(" ".join([base, "--device cpu", *flags]).split())


def errors(*flags, base=TINY):
    return "\n".join(findings(*flags, base=base).errors)


WITHOUT_SPLIT = TINY.replace("--split 90,10,0", "")


def test_no_data():
    assert "--mock-data" in errors()
    assert errors("--mock-data") == ""


def test_prefixes(corpus):
    assert "no data at nope" in errors("--data-path nope")
    assert f"Did you mean {corpus}?" in errors(f"--data-path {Path(corpus).parent}")
    for suffix in (".bin", ".idx"):
        found = findings(f"--data-path {corpus}{suffix}")
        assert found.errors == [] and found.data[0]["prefix"] == corpus


def test_the_last_data_path_wins_with_a_notice(corpus):
    found = findings(f"--data-path nope --data-path {corpus}")
    assert found.errors == [] and any("--data-path" in notice for notice in found.notices)


@pytest.mark.parametrize(("documents", "split"), [(10, "--split 969,30,1"), (100, ""), (2, "")])
def test_an_empty_split_is_named_with_a_ratio_that_works(documents, split, tmp_path):
    data = f"--data-path {write_corpus(tmp_path / 'a', documents)}"
    message = errors(data, split, base=WITHOUT_SPLIT)
    assert re.search("the (validation|test) split of .* empty", message)
    assert errors(data, re.search(r"Try (--split [\d,]+)", message)[1]) == ""


def test_ids_beyond_the_vocabulary(tmp_path):
    data = "--data-path " + write_documents(tmp_path / "a", [[1, 2]] * 50 + [[4999, 3]])
    assert "ids up to 4999, and the vocabulary has 256" in errors(data)
    assert "ids up to 4999" in errors(data, "--extra-vocab-size 4743")
    assert errors(data, "--extra-vocab-size 4744") == ""


def test_data_from_another_tokenizer(clean, bpe, sentencepiece_model):
    data = f"--data-path {clean}"
    other = f"--tokenizer-type GPTSentencePieceTokenizer --tokenizer-model {sentencepiece_model}"
    assert f"another tokenizer: HuggingFaceTokenizer from {bpe}" in errors(data, other)
    assert errors(data, other, "--allow-tokenizer-mismatch") == ""
    # The same vocabulary, read by another class.
    assert errors(data, f"--tokenizer-type QwenTokenizer --tokenizer-model {bpe}") == ""


def test_a_record_lapses_when_another_tool_rewrites_the_corpus(source, flags, clean, tmp_path):
    prefix = preprocess(source, tmp_path / "a", flags)
    assert "ids up to" in errors(f"--data-path {prefix}")
    assert errors(f"--data-path {write_corpus(prefix)}") == ""


def test_flags_that_need_document_ends(source, bpe, tmp_path):
    prefix = preprocess(source, tmp_path / "a", hugging_face(bpe))
    found = findings(f"--data-path {prefix} --eod-mask-loss", hugging_face(bpe))
    assert any("without --append-eod" in notice for notice in found.notices)


def overwrite(path, offset, content):
    with open(path, "r+b") as file:
        file.seek(offset, os.SEEK_SET if offset >= 0 else os.SEEK_END)
        file.write(content)


def edit_record(prefix, **fields):
    path = Path(f"{prefix}.meta.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


DAMAGE = {
    "short bin": (lambda p: os.truncate(f"{p}.bin", 100), "damaged or incomplete"),
    "short idx": (lambda p: os.truncate(f"{p}.idx", 100), "damaged or incomplete"),
    "empty idx": (lambda p: os.truncate(f"{p}.idx", 0), "not a Megatron index"),
    "no bin": (lambda p: os.unlink(f"{p}.bin"), ".bin not found"),
    "lengths": (lambda p: overwrite(f"{p}.idx", 60, bytes(40)), "do not add up"),
    "pointers": (lambda p: overwrite(f"{p}.idx", 400, bytes(40)), "do not add up"),
    "bounds": (lambda p: overwrite(f"{p}.idx", -40, bytes(40)), "do not add up"),
    "tokens": (lambda p: overwrite(f"{p}.bin", 100, b"\xff" * 8), "ids up to 65535"),
    "short record": (lambda p: os.truncate(f"{p}.meta.json", 30), "meta.json is damaged"),
    "edited record": (lambda p: edit_record(p, largest_id="9"), "meta.json is damaged"),
    "newer record": (lambda p: edit_record(p, version=2), "newer megatron_ext"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damaged_files(kind, source, bpe, flags, tmp_path):
    damage, message = DAMAGE[kind]
    damage(prefix := preprocess(source, tmp_path / "a", flags))
    assert message in errors(f"--data-path {prefix}", hugging_face(bpe))


def test_tokens_and_epochs_of_each_corpus(corpus, tmp_path, capsys):
    small = write_corpus(tmp_path / "small", 20)
    blend = f"--data-path 1 {corpus} 3 {small} --train-iters 100"
    shares = [share for share in findings(blend).data if share["split"] == "training"]
    drawn = 100 * 8 * 32
    assert [share["tokens"] for share in shares] == [drawn / 4, drawn * 3 / 4]
    epochs = drawn * 3 / 4 / sum(map(len, sequences_in(small)[:18]))
    assert shares[1]["epochs"] == pytest.approx(epochs)
    main(f"check {TINY} --device cpu {blend}".split())
    shown = capsys.readouterr().out
    assert "19,200" in shown and "epochs" in shown


def test_weight_zero_is_dropped(corpus):
    found = findings(f"--data-path 1 {corpus} 0 absent")
    assert found.errors == [] and {share["prefix"] for share in found.data} == {corpus}
    assert "absent has weight 0, and is left out." in found.notices


@pytest.mark.parametrize(
    ("blend", "message"),
    [
        ("0 {0} 0 {0}", "not all 0"),
        ("-1 {0} 2 {0}", "0 or more"),
        ("nan {0} 2 {0}", "0 or more"),
        ("0.5 {0} {0}", "not one before every prefix"),
        ("0.5 {0} {0} {0}", "not one before every prefix"),
        ("{0} {0} --train-iters 1000", "stops after one pass"),
        ("1 {0} 2 {0} --full-validation --eval-micro-batch-size 1", "can have no weights"),
    ],
)
def test_blends_that_cannot_work(blend, message, corpus):
    assert message in errors("--data-path " + blend.format(corpus))


def test_padding_that_depends_on_tensor_parallelism_is_noted():
    flags = "--mock-data --vocab-size 50257 --make-vocab-size-divisible-by 1"
    parallel = "--tensor-model-parallel-size 2"

    def is_noted(*more):
        found = findings(flags, *more)
        assert found.errors == []
        return any("50258 rows here, and to 50257" in notice for notice in found.notices)

    assert is_noted(parallel)
    assert not is_noted() and not is_noted(parallel, "--padded-vocab-size 50258")


@pytest.mark.parametrize(
    ("tokens", "extra", "rows"),
    [(100002, 2400, 102528), (100002, 2398, 102400), (151646, 293, 152064), (151646, 290, 151936)],
)
def test_extra_rows_are_added_before_rounding(tokens, extra, rows):
    found = findings(f"--mock-data --vocab-size {tokens} --extra-vocab-size {extra}")
    assert any(f"the embedding has {rows} rows" in notice for notice in found.notices)


def test_a_corpus_too_small_for_one_sample_of_an_unweighted_blend(corpus, tmp_path):
    small = write_documents(tmp_path / "small", [[1, 2, 3]] * 30)
    assert f"the validation split of {small} has 9 tokens" in errors(
        f"--data-path {corpus} {small}"
    )
