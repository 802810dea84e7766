"""Every reader takes the same encodings, and names the line of bytes that do not decode."""

import codecs

import pytest

from megatron_ext.errors import UsageError
from megatron_ext.files.records import json_lines
from megatron_ext.files.text import read_text

WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
# In UTF-16 and UTF-32, U+0A0A has the bytes of two newlines.
TEXT = "a \u0a0a é\r\n日本 \U0001f600\rlast\n"


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])
@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
def test_the_encoding_changes_nothing(encoding, mark, tmp_path):
    (tmp_path / "a").write_bytes((mark + TEXT).encode(encoding))
    assert read_text(tmp_path / "a") == "a \u0a0a é\n日本 \U0001f600\nlast\n"


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode() + b"caf\xe9\nmore",
        codecs.BOM_UTF8 + TEXT.encode() + b"\xe9\nmore",
        *(f"\ufeff{TEXT}\ud83d\nmore".encode(encoding, "surrogatepass") for encoding in WIDE),
        TEXT.encode("utf-16") + b"a",
        TEXT.encode("utf-32") + b"\xff\xff\xff\xff",
    ],
    ids=["latin-1", "marked latin-1", *WIDE, "cut short", "beyond unicode"],
)
def test_bytes_that_do_not_decode_are_named_by_their_line(content, tmp_path):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(UsageError, match="a, line 4: not valid Unicode"):
        read_text(tmp_path / "a")


def test_joined_jsonl_files_keep_their_line_numbers():
    assert list(json_lines("a", "1\n\n\ufeff2\n")) == [("a, line 1", 1), ("a, line 3", 2)]


@pytest.mark.parametrize("line", ['{"cut', "[" * 100_000], ids=["cut", "deep"])
def test_a_line_that_is_not_json_is_named(line):
    with pytest.raises(UsageError, match="a, line 2: not JSON"):
        list(json_lines("a", f"1\n{line}\n"))
