"""Files of texts, prompts and conversations are read alike, however they were stored."""

import gzip
import json

import pytest
import zstandard

from megatron_ext.errors import UsageError
from megatron_ext.files.data_files import read_data, text_blocks
from megatron_ext.inference.options import PromptOptions
from megatron_ext.inference.prompts import read_prompts
from megatron_ext.preprocess.conversations import ConversationReader
from megatron_ext.preprocess.options import ConversationOptions
from tests.data.samples import load

ROW = json.dumps({"prompt": "1 2", "response": "3"}) + "\n"
STORED = {
    "a.jsonl": (ROW.encode("utf-8-sig") * 2),
    "a.jsonl.gz": gzip.compress(ROW.encode("utf-8-sig"), mtime=0) * 2,
    "a.jsonl.zst": zstandard.compress(ROW.encode() * 2),
    "bare-16.jsonl": (ROW * 2).encode("utf-16-le"),
    "a-32.jsonl": (ROW * 2).encode("utf-32"),
}


def prompts(path, form=None):
    found = read_prompts(PromptOptions(prompts_file=str(path), prompts_format=form))
    return [each.record["prompt"] for each in found]


def conversations(path):
    tokenizer = load("--tokenizer-type NullTokenizer --vocab-size 10")
    (file,) = ConversationReader(tokenizer, ConversationOptions()).open(str(path))
    return [file[number].tokens.tolist() for number in range(len(file))]


@pytest.mark.parametrize("name", STORED)
def test_prompts_and_conversations(name, tmp_path):
    (tmp_path / name).write_bytes(STORED[name])
    assert prompts(tmp_path / name) == ["1 2"] * 2
    assert conversations(tmp_path / name) == [[1, 2, 3, 9]] * 2


@pytest.mark.parametrize("size", [1, 2, 3, 100])
def test_the_blocks_of_joined_files(size, tmp_path):
    (tmp_path / "a").write_bytes("\ufeffa\r\n\ufeffb\ufeffc\r\n".encode())
    assert "".join(text_blocks(str(tmp_path / "a"), size)) == "a\nb\ufeffc\n"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"a\n" * 50_000 + b"caf\xe9", "line 50001: not valid Unicode"),
        ("ああ a".encode("utf-16-le"), "line 1 holds a zero byte"),
        (gzip.compress(b"a" * 100, mtime=0)[:-9], "cannot read"),
    ],
    ids=["late latin-1", "unmarked utf-16", "cut gzip"],
)
def test_what_is_not_text_is_refused(content, expected, tmp_path):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(UsageError, match=expected):
        read_data(str(tmp_path / "a"))


@pytest.mark.parametrize("read", [prompts, conversations])
def test_endless_nesting_names_its_line(read, tmp_path):
    (tmp_path / "a.jsonl").write_text(ROW + "[" * 200_000)
    with pytest.raises(UsageError, match="line 2: not JSON"):
        read(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", '{"prompt": "A"}'),
        ("a", 'My prompts\n{"prompt": "A"}'),
        ("a.csv", 'question\n"The capital, he said"'),
        ("a.txt", "id\tprompt\n1\tA"),
        ("a.txt", "```text\nA\n```"),
    ],
)
def test_lines_that_may_be_no_prompts_need_a_flag(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match="--prompts-format text"):
        prompts(tmp_path / name)
    assert prompts(tmp_path / name, "text") == content.split("\n")


def test_jsonl_under_any_name(tmp_path):
    (tmp_path / "a.txt").write_text('{"prompt": "A"}')
    assert prompts(tmp_path / "a.txt", "jsonl") == ["A"]
