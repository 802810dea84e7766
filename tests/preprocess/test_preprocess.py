import itertools
import json
import multiprocessing
import os
import shutil
import signal
import tempfile
import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from megatron_ext.data.corpus import Corpus, Metadata
from megatron_ext.errors import UsageError
from megatron_ext.files.lock import only_writer
from megatron_ext.preprocess import workers as encoding
from megatron_ext.preprocess.writer import CorpusWriter, Counts
from tests.data.samples import (
    END,
    TEXTS,
    hugging_face,
    jsonl,
    load,
    preprocess,
    preprocess_words,
    sequences_in,
    stored,
    write_jsonl,
    write_variant,
)

FORK = multiprocessing.get_context("fork")
documents_of_sentences = st.lists(
    st.lists(st.lists(st.integers(0, 2**16 - 1), min_size=1, max_size=5), max_size=3), max_size=6
)


def encoded(documents, dtype):
    sentences = [sentence for document in documents for sentence in document]
    return encoding.Encoded(
        np.array([id_ for sentence in sentences for id_ in sentence], dtype),
        np.array([len(sentence) for sentence in sentences], np.int32),
        np.array([len(document) for document in documents], np.int64),
    )


@given(st.lists(documents_of_sentences, max_size=4), st.sampled_from([np.uint16, np.int32]))
def test_the_index_is_upstreams_wherever_writing_stops(batches, dtype):
    batches = [*batches, [[[1]]]]
    documents = [document for batch in batches for document in batch]
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("megatron_ext.preprocess.writer._CHUNK_ITEMS", 3)
        ours, theirs, counts = f"{folder}/ours", f"{folder}/theirs", Counts()
        for batch in batches:
            with closing(CorpusWriter(Path(folder, "work"), dtype, counts)) as writer:
                writer.append(encoded(batch, dtype))
                counts = Counts(**vars(counts))
                writer.append(encoded([[[9, 9]]], dtype))  # Written, but never recorded.
        with closing(CorpusWriter(Path(folder, "work"), dtype, counts)) as writer:
            writer.publish(ours, lambda index: Metadata(index, "", {}, None, 1, 0, False, 0, 0))

        builder = IndexedDatasetBuilder(f"{theirs}.bin", dtype)
        flat = [[id_ for sentence in document for id_ in sentence] for document in documents]
        for ids, document in zip(flat, documents, strict=True):
            builder.add_document(ids, [len(sentence) for sentence in document])
        builder.finalize(f"{theirs}.idx")
        assert stored(ours) == stored(theirs)

        corpus = Corpus(ours)
        starts = corpus.document_starts(0, len(documents) + 1).tolist()
        assert [corpus.read(a, b - a).tolist() for a, b in itertools.pairwise(starts)] == flat
        assert (corpus.documents, corpus.tokens) == (len(flat), sum(map(len, flat)))


def killed_at(moment, *arguments):
    """Preprocess in a process that is killed before its nth step on disk. True if it got there."""

    def run():
        steps = itertools.count()

        def fatal(call):
            def step(*args, **kwargs):
                if next(steps) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)
                return call(*args, **kwargs)

            return step

        os.fsync, os.replace, os.unlink = map(fatal, (os.fsync, os.replace, os.unlink))
        preprocess(*arguments)

    process = FORK.Process(target=run)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


@pytest.mark.slow
def test_a_kill_at_any_step(source, flags, clean, tmp_path, small_batches, monkeypatch):
    monkeypatch.setattr("megatron_ext.preprocess.sources.BATCH_CHARACTERS", 5000)
    older_text = write_jsonl(tmp_path / "older.jsonl", TEXTS[::-1])
    for moment in itertools.count():
        out = tmp_path / str(moment) / "out"
        # The same size as the new corpus, so only the order of the steps keeps them apart.
        older = stored(prefix := preprocess(older_text, out, flags))
        if not killed_at(moment, source, out, flags):
            break
        if os.path.exists(f"{prefix}.idx"):
            assert stored(prefix) in (older, stored(clean)) and Corpus(prefix).metadata
        else:
            with pytest.raises(UsageError, match="has not finished"):
                Corpus(prefix)
        assert stored(preprocess(source, out, flags)) == stored(clean)
        assert sorted(path.suffix for path in out.parent.iterdir()) == [".bin", ".idx", ".json"]
    assert moment > 15


@pytest.fixture
def tokenized(monkeypatch):
    """The line numbers that this process goes on to tokenize."""
    lines, call = [], encoding.RecordEncoder.__call__

    def noting(encoder, batch):
        lines.extend(number for number, _ in batch.records)
        return call(encoder, batch)

    monkeypatch.setattr(encoding.RecordEncoder, "__call__", noting)
    return lines


def test_a_rerun_continues(source, flags, clean, tmp_path, small_batches, tokenized):
    assert killed_at(14, source, tmp_path / "out", flags, "--workers 2")
    assert stored(preprocess(source, tmp_path / "out", flags)) == stored(clean)
    assert tokenized[0] > 1 and tokenized[-1] == len(TEXTS)


@pytest.mark.parametrize("change", ["input", "flags", "work"])
def test_stale_work_is_not_continued(change, flags, clean, tmp_path, small_batches):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS[1:] if change == "input" else TEXTS)
    assert killed_at(14, path, tmp_path / "out", flags, "--eod-token 5" * (change == "flags"))
    if change == "input":
        write_jsonl(path)
    if change == "work":
        os.truncate(tmp_path / "out.partial/0.tokens", 10)
    assert stored(preprocess(path, tmp_path / "out", flags)) == stored(clean)


def test_a_changed_tokenizer_starts_the_work_over(source, bpe, tmp_path, small_batches, tokenized):
    folder = shutil.copytree(bpe, tmp_path / "tokenizer")
    flags = f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {folder} --workers 1"
    assert killed_at(14, source, tmp_path / "out", flags)
    (folder / "tokenizer.json").touch()
    preprocess(source, tmp_path / "out", flags)
    assert tokenized[0] == 1


def test_a_second_job_is_refused_and_leaves_the_work(source, flags, tmp_path, refusal):
    folder, locked, done = tmp_path / "out.partial", FORK.Event(), FORK.Event()

    def hold():
        with only_writer(str(folder), []):
            locked.set()
            done.wait(60)

    (first := FORK.Process(target=hold)).start()
    try:
        assert locked.wait(60)
        message = refusal(preprocess_words(source, tmp_path / "out", flags))
    finally:
        done.set()
        first.join()
    assert f"--output-prefix: process {first.pid} on" in message and folder.exists()


def test_a_killed_worker_is_reported(source, flags, tmp_path, refusal, monkeypatch):
    monkeypatch.setattr(encoding.RecordEncoder, "__call__", lambda *_: os._exit(9))
    assert "fewer --workers" in refusal(
        preprocess_words(source, tmp_path / "o", flags, "--workers 2")
    )


@pytest.mark.slow
def test_memory_does_not_grow_with_the_input(flags, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_ext.preprocess.sources.BATCH_CHARACTERS", 20_000)
    peaks = []
    for copies in (30, 300):
        path = write_jsonl(tmp_path / "a.jsonl", TEXTS * copies)
        tracemalloc.start()
        preprocess(path, tmp_path / "out", flags, "--workers 2")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < path.stat().st_size / 4


def test_several_keys(flags, clean, tmp_path):
    pairs = zip(TEXTS, reversed(TEXTS), strict=True)
    path = tmp_path / "a.jsonl"
    path.write_text("".join(json.dumps({"text": a, "title": b}) + "\n" for a, b in pairs))
    assert stored(preprocess(path, tmp_path / "o", flags, "--json-keys title text")) == stored(
        clean
    )
    assert sequences_in(f"{tmp_path}/o_title_document") == sequences_in(clean)[::-1]


def test_upstreams_other_flags(source, flags, clean, tmp_path, refusal, capsys):
    out = tmp_path / "out"
    message = refusal(preprocess_words(source, out, flags, "--split-sentences --partitions 1"))
    assert "--split-sentences is not supported" in message and not list(tmp_path.iterdir())
    assert stored(preprocess(source, out, flags, "--partitions 4 --log-interval 9")) == stored(
        clean
    )
    assert "--partitions is not needed" in capsys.readouterr().err


def test_all_mistakes_are_listed_at_once(tmp_path, refusal):
    tokenizer = "--tokenizer-type Llama3Tokenizer --workers 0"
    message = refusal(preprocess_words(tmp_path / "nope", f"{tmp_path}/", tokenizer))
    for part in (
        "nope: no such file",
        "must end in a name",
        "needs --tokenizer-model",
        "--workers",
    ):
        assert part in message


def test_a_tokenizer_without_an_end_token(source, bpe, clean, tmp_path, refusal):
    flags = hugging_face(write_variant(bpe, tmp_path / "no_eos")) + " --append-eod"
    assert "--eod-token" in refusal(preprocess_words(source, tmp_path / "out", flags))
    assert "not one token" in refusal(
        preprocess_words(source, tmp_path / "o", flags, "--eod-token zq")
    )
    assert stored(preprocess(source, tmp_path / "out", flags, f"--eod-token {END}")) == stored(
        clean
    )


def test_a_tokenizer_that_adds_its_own_end_token(source, bpe, flags, clean, tmp_path):
    own = hugging_face(write_variant(bpe, tmp_path / "own", f"$A {END}", eos_token=END))
    assert stored(preprocess(source, tmp_path / "out", flags, own)) == stored(clean)
    split = write_jsonl(tmp_path / "split.jsonl", [["one", "", "two"], ["three"]])
    expected = preprocess(split, tmp_path / "plain", flags)
    assert stored(preprocess(split, tmp_path / "out", flags, own)) == stored(expected)


def test_an_end_token_that_also_begins_a_text_is_still_appended(
    source, bpe, flags, clean, tmp_path
):
    leading = hugging_face(write_variant(bpe, tmp_path / "bos", f"{END} $A", eos_token=END))
    made, eod = preprocess(source, tmp_path / "out", flags, leading), load(leading).eod
    assert sequences_in(made) == [[eod, *ids] for ids in sequences_in(clean)]


def test_ids_as_input(tmp_path, refusal):
    path, flags = tmp_path / "a.jsonl", "--tokenizer-type NullTokenizer --vocab-size 70000"
    path.write_text(jsonl(["1 2 69998", "4"]))
    assert sequences_in(preprocess(path, tmp_path / "out", flags)) == [[1, 2, 69998], [4]]
    path.write_text(jsonl(["1 2", "70001"]))
    assert "a.jsonl:2: '70001'" in refusal(preprocess_words(path, tmp_path / "out", flags))


def test_a_log_interval_replaces_the_bar_with_lines(source, flags, tmp_path, small_batches, capsys):
    def lines(*more):
        preprocess(source, tmp_path / "out", flags, *more)
        return "".join(capsys.readouterr())

    assert "tokenizing" in lines()
    often, seldom = lines("--log-interval 1"), lines("--log-interval 1000000")
    assert "tokenizing" not in often and often.count("\n") > seldom.count("\n")
