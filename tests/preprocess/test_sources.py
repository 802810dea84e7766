"""However the text is stored, it gives the same files, or a message that names the cause."""

import bz2
import gzip
import json
import sys

import pytest

from megatron_ext.errors import UsageError
from megatron_ext.preprocess.options import InputOptions
from megatron_ext.preprocess.sources import find_inputs, read_batches
from tests.data.samples import TEXTS, jsonl, preprocess, preprocess_words, stored, write_jsonl

JSONL, LINES = jsonl(TEXTS), "\n".join(TEXTS) + "\n"


def zstd(content):
    return pytest.importorskip("zstandard").compress(content)


SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "utf-32 without a mark": lambda text: text.encode("utf-32-le"),
    "joined files": lambda text: b"".join(x.encode("utf-8-sig") for x in text.splitlines(True)),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "zstd": lambda text: zstd(text.encode()),
    "zstd frames": lambda text: b"".join(zstd(x.encode()) for x in text.splitlines(True)),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_the_way_a_file_was_saved_changes_nothing(way, flags, clean, tmp_path):
    for name, text in [("a.jsonl", JSONL), ("a.txt", LINES), ("unnamed", JSONL)]:
        (tmp_path / name).write_bytes(SAVED_AS[way](text))
        assert stored(preprocess(tmp_path / name, tmp_path / "out", flags)) == stored(clean), name


def test_parquet(flags, clean, tmp_path, refusal):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    path, out = tmp_path / "a.parquet", tmp_path / "out"
    parquet.write_table(arrow.table({"id": range(60), "text": TEXTS}), path, row_group_size=7)
    assert stored(preprocess(path, out, flags)) == stored(clean)
    assert "among id, text" in refusal(preprocess_words(path, out, flags, "--json-keys body"))
    parquet.write_table(arrow.table({"text": ["a", None]}), path)
    assert "a.parquet, row 2" in refusal(preprocess_words(path, out, flags))
    path.write_bytes(path.read_bytes()[:-9])
    assert "as Parquet" in refusal(preprocess_words(path, out, flags))


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_compressed_shards_with_any_workers(workers, flags, clean, tmp_path, small_batches):
    folder = tmp_path / "shards"
    folder.mkdir()
    for number in (2, 0, 1):
        content = jsonl(TEXTS[20 * number : 20 * number + 20]).encode()
        (folder / f"{number}.jsonl.gz").write_bytes(gzip.compress(content))
    (folder / "README.md").write_text("not data")
    write_jsonl(folder / ".hidden.jsonl")
    # The output lands among the input, and must not be read by the next run.
    for given in (folder, f"{folder}/*.gz", f"{folder}/0.jsonl.gz {folder}"):
        made = preprocess(given, folder / "out", flags, f"--workers {workers}")
        assert stored(made) == stored(clean)


@pytest.mark.parametrize(
    ("unit", "documents"), [("paragraph", ["a\nb", "c"]), ("file", ["a\nb\n\n\nc"])]
)
def test_text_units(unit, documents, flags, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\r\na\r\nb\r\n\r\n\r\nc\r\n\r\n")
    made = preprocess(tmp_path / "a.txt", tmp_path / "a", flags, f"--text-unit {unit}")
    expected = preprocess(write_jsonl(tmp_path / "b.jsonl", documents), tmp_path / "b", flags)
    assert stored(made) == stored(expected)


BAD_RECORDS = {
    b'{"content": "a"}': "no key 'text'; it has 'content'",
    b'{"text": "cut sho': "not JSON",
    b'{"text": null}': "is null, not text",
    b'{"text": ["a", 1]}': "is 1, not text",
    b'["a"]': "not a JSON object",
    b'{"text": "caf\xe9"}': "not valid Unicode",
    b'{"text": "\\ud83d"}': "not valid Unicode",
    b'{"text": "' + b"a" * 5000 + b'"}': "longer than --max-record-mb",
    b" " * 5000 + b'{"text": "a"}': "longer than --max-record-mb",
}


@pytest.mark.parametrize("record", BAD_RECORDS, ids=range(len(BAD_RECORDS)))
def test_a_bad_record_is_named_or_skipped(record, flags, clean, tmp_path, refusal, capsys):
    path, out, limit = tmp_path / "a.jsonl", tmp_path / "out", "--max-record-mb 0.001"
    path.write_bytes(jsonl(TEXTS[:2]).encode() + b"\n" + record + b"\n" + jsonl(TEXTS[2:]).encode())
    message = refusal(preprocess_words(path, out, flags, limit))
    assert f"{path}:4: " in message and BAD_RECORDS[record] in message
    assert "--skip-invalid" in message
    assert list(tmp_path.iterdir()) == [path]
    assert stored(preprocess(path, out, flags, limit, "--skip-invalid")) == stored(clean)
    assert "skipped 1 invalid record" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("encoding", "bad"), [("utf-16-le", b"\x3d\xd8"), ("utf-32-be", b"\xff\xff\xff\xff")]
)
def test_bad_bytes_in_a_wide_encoding(encoding, bad, flags, clean, tmp_path, refusal, capsys):
    path, out = tmp_path / "a.txt", tmp_path / "out"
    before, after = f"\ufeff{TEXTS[0]}\n", LINES.removeprefix(TEXTS[0])
    path.write_bytes(before.encode(encoding) + bad + after.encode(encoding) + b"a")
    assert f"{path}:2: the text is not valid Unicode" in refusal(preprocess_words(path, out, flags))
    assert stored(preprocess(path, out, flags, "--skip-invalid")) == stored(clean)
    assert "skipped 2 invalid records" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl.gz", lambda: gzip.compress(JSONL.encode())[:-30], "cannot read"),
        ("a.jsonl.zst", lambda: zstd(JSONL.encode())[:-30], "middle of a frame"),
        ("a.bz2", lambda: bz2.compress(JSONL.encode(), 5), "is a bzip2 file"),
        ("a.jsonl", lambda: b"\n\n", "no text"),
        ("a.txt", JSONL.encode, "--input-format jsonl"),
        ("a.csv", lambda: b"id,words\n1,a\n", "no header with one of the columns text"),
        ("a.arrow", lambda: b"ARROW1", "is a table"),
        ("array", lambda: json.dumps([{"text": "a"}], indent=1)[:-1].encode(), "not a whole JSON"),
        ("a.bin", lambda: bytes([7, 0, 0, 0] * 50), "not plain text"),
    ],
)
def test_unusable_files(name, content, message, flags, tmp_path, refusal):
    (tmp_path / name).write_bytes(content())
    assert message in refusal(preprocess_words(tmp_path / name, tmp_path / "out", flags))
    assert not list(tmp_path.glob("out*"))


def test_a_missing_extra_is_named(flags, tmp_path, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "zstandard", None)
    (tmp_path / "a.zst").write_bytes(b"\x28\xb5\x2f\xfd")
    assert "formats extra" in refusal(preprocess_words(tmp_path / "a.zst", tmp_path / "o", flags))


def test_an_empty_shard_is_pointed_out(source, flags, clean, tmp_path, capsys):
    (empty := tmp_path / "a.jsonl").touch()
    assert stored(preprocess(f"{empty} {source}", tmp_path / "out", flags)) == stored(clean)
    assert f"{empty} is empty" in capsys.readouterr().err


def test_a_folder_follows_links_and_tells_what_it_leaves_out(tmp_path, capsys):
    for name in ("in/a.jsonl", "in/b.jsonl.xz", "elsewhere/c.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "in/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    assert [path.name for path in find_inputs([f"{tmp_path}/in"])] == ["a.jsonl", "c.jsonl"]
    assert "b.jsonl.xz" in capsys.readouterr().err
    (tmp_path / "in/broken.jsonl").symlink_to(tmp_path / "gone")
    with pytest.raises(UsageError, match="broken"):
        find_inputs([f"{tmp_path}/in"])


def test_a_piece_of_a_jsonl_file_is_not_taken_for_prose(tmp_path):
    (path := tmp_path / "part.jsonl.001").write_text('cut"}\n{"text": "whole"}\n')
    assert next(read_batches(path, InputOptions())).format == "jsonl"
