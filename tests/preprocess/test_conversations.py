"""One conversation gives the same tokens in every form and file, and is tokenized once."""

import csv
import gzip
import io
import json
import os
import pickle

import lmdb
import msgpack
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_ext import cli
from megatron_ext.errors import UsageError
from megatron_ext.preprocess import conversations, tables
from megatron_ext.preprocess.conversations import ConversationReader
from megatron_ext.preprocess.options import ConversationOptions, InputOptions
from megatron_ext.preprocess.records import parse_record
from megatron_ext.preprocess.sources import find_inputs, read_batches
from tests.chat import templates
from tests.chat.test_turns import TEMPLATES, say

ASKED, ANSWER = 'Is it "late",\nor é?', "No; at nine."
CHAT = [say("user", ASKED), say("assistant", ANSWER)]
EXPECTED = [(f"<|start|>user:{ASKED}<|end|>\n<|start|>assistant:", f"{ANSWER}<|end|>")]
ROWS = {
    "messages": {"messages": CHAT},
    "roles in capitals": {"messages": [each | {"role": each["role"].title()} for each in CHAT]},
    "parts": {"messages": [say(m["role"], [{"type": "text", "text": m["content"]}]) for m in CHAT]},
    "sharegpt": {
        "conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": ANSWER}]
    },
    "alpaca": {"instruction": 'Is it "late",', "input": "or é?", "output": ANSWER},
    "pair": {"prompt": ASKED, "completion": ANSWER},
    "trl": {"prompt": CHAT[:1], "completion": CHAT[1:]},
}


def as_csv(rows, title="", **options):
    text = io.StringIO()
    writer = csv.writer(text, **options)
    writer.writerow(name.title() for name in rows[0])
    for row in rows:
        writer.writerow(
            each if isinstance(each, str) else json.dumps(each) for each in row.values()
        )
        writer.writerow([])
    return title + text.getvalue()


def write_lmdb(folder, values):
    with lmdb.open(str(folder)) as store, store.begin(write=True) as writing:
        writing.put(b"__len__", b"\x80\x04K\x02.")
        for number, value in enumerate(values):
            writing.put(str(number).encode(), value)


WRITERS = {
    "a.jsonl": lambda path, rows: path.write_text("\n".join(map(json.dumps, rows))),
    "a.json": lambda path, rows: path.write_text(json.dumps(rows, indent=2), "utf-16"),
    "a.json.gz": lambda path, rows: path.write_bytes(gzip.compress(json.dumps(rows).encode())),
    "a.parquet": lambda path, rows: pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist(rows), path
    ),
    "a.csv": lambda path, rows: path.write_text(as_csv(rows), "utf-8-sig"),
    "b.csv": lambda path, rows: path.write_text(as_csv(rows, "Our chats\n\n", delimiter=";")),
    "a.tsv": lambda path, rows: path.write_text(as_csv(rows, delimiter="\t")),
    "store": lambda path, rows: write_lmdb(path, map(msgpack.packb, rows)),
}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return templates.byte_encoder(TEMPLATES["plain"], tmp_path_factory.mktemp("tokenizer"))


def opened(encoder, path, **options):
    return ConversationReader(encoder.tokenizer, ConversationOptions(**options)).open(str(path))


def texts(encoder, path, **options):
    files = opened(encoder, path, **options)
    return [templates.trained_texts(encoder, file[n]) for file in files for n in range(len(file))]


@pytest.mark.parametrize("name", WRITERS)
def test_every_form_in_every_file(name, encoder, tmp_path):
    for form, row in ROWS.items():
        (tmp_path / form).mkdir()
        WRITERS[name](tmp_path / form / name, [row] * 2)
    assert texts(encoder, tmp_path) == [EXPECTED] * 2 * len(ROWS)
    assert texts(encoder, tmp_path / "p*" / name) == [EXPECTED] * 2 * 2


def test_a_tool_call_in_three_forms(encoder, tmp_path):
    function = {"name": "tide", "arguments": {"port": "x"}}
    as_text = function | {"arguments": '{"port": "x"}'}
    turns = [
        ("human", "q"),
        ("function_call", json.dumps(function)),
        ("observation", "9"),
        ("gpt", "a"),
    ]
    rows = [{"conversations": [{"from": role, "value": text} for role, text in turns]}]
    for call in (function, as_text):
        called = {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]}
        rows.append(
            {"messages": [say("user", "q"), called, say("tool", "9"), say("assistant", "a")]}
        )
    WRITERS["a.json"](tmp_path / "a.json", rows)
    first, *others = texts(encoder, tmp_path)
    assert [answer for _, answer in first] == [f"<call>{json.dumps(function)}<|end|>", "a<|end|>"]
    assert others == [first] * 2


def test_a_table_beside_other_data_is_left_out(encoder, tmp_path):
    WRITERS["a.jsonl"](tmp_path / "a.jsonl", [ROWS["pair"]])
    (tmp_path / "manifest.csv").write_text("file,rows\na.jsonl,1")
    assert texts(encoder, tmp_path) == [EXPECTED]


def test_columns_can_be_mapped(encoder, tmp_path):
    WRITERS["a.csv"](tmp_path / "a.csv", [{"q": ASKED, "a": ANSWER}])
    assert texts(encoder, tmp_path, data_columns=["prompt=q", "response=a"]) == [EXPECTED]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", json.dumps([ROWS["pair"]] * 2)[:-1], "row 3: not a whole JSON array"),
        ("a.json", json.dumps([ROWS["pair"], 3]), "row 2: not a JSON object"),
        ("a.jsonl", '{"instruction": "q", "output": ["a", "b"]}', "not text or its parts"),
        ("a.json", "[]", "has no rows"),
        ("a.csv", "q,a\n1,2", "no header with one of the columns"),
        ("a.csv", "prompt,response\na,b\na,b,c", "line 3: it has 3 cells"),
        ("a.csv", 'prompt,response\na,"b\nc,d', "line 2: not CSV"),
        ("a.jsonl", '{"q": "a"}', "line 1: a row needs .* It has 'q'"),
        ("a.jsonl", json.dumps({"messages": [CHAT[0], CHAT[1] | {"weight": 0.5}]}), "Only 0 and 1"),
        ("a.jsonl", json.dumps({"messages": [CHAT[0], say("assistant", None)]}), 'no "content"'),
    ],
)
def test_a_bad_file_is_named_with_its_place(name, content, message, encoder, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match=message):
        opened(encoder, tmp_path / name)


def test_a_file_is_tokenized_again_only_when_something_changes(encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(conversations, "BATCH_CHARACTERS", 1)  # So that workers share it.
    path = tmp_path / "a.jsonl"
    WRITERS["a.jsonl"](path, [ROWS["pair"] | {"id": 1}, ROWS["pair"]])
    (first,) = opened(encoder, path)
    assert list(first.notes()) == [
        f"{path}: 1 of 2 rows have the key 'id', which is not read (first: line 1)."
    ]
    with monkeypatch.context() as patch:
        patch.setattr(conversations, "read_batches", None)
        assert opened(encoder, path)[0].folder == first.folder
    assert len(pickle.dumps(first)) < 1000
    (tmp_path / "template").write_text(TEMPLATES["has no end token"])
    assert texts(encoder, path, chat_template=str(tmp_path / "template")) != [EXPECTED] * 2
    os.truncate(first.folder / "tokens", 8)
    with pytest.raises(UsageError, match="is damaged"):
        opened(encoder, path)
    path.write_text(path.read_text().replace("nine", "five"))
    assert "five" in texts(encoder, path)[0][0][1]


def test_inspect_marks_the_trained_tokens(encoder, tmp_path, capsys):
    WRITERS["a.json"](tmp_path / "a.json", [{"prompt": "q\x1b", "response": "é"}])
    cli.main(
        ["inspect", str(tmp_path / "a.json"), "--hf-model", encoder.template.library.name_or_path]
    )
    shown = capsys.readouterr().out
    assert r"<|start|>user:q\x1b<|end|>\n<|start|>assistant:[[é<|end|>]]\n" in shown
    assert "row 1: 25 tokens, 3 trained" in shown


@given(
    st.lists(st.dictionaries(st.text(), st.text() | st.integers())),
    st.integers(1, 9),
    st.booleans(),
)
def test_an_array_is_read_in_blocks_of_any_size(rows, block, is_indented):
    text = io.StringIO(json.dumps(rows, indent=2 if is_indented else None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "_BLOCK", block)
        assert [row for _, row, _ in tables.json_array("a", text, 10**6)] == rows


def documents(path, **options):
    reading = InputOptions([], **options)
    batches = [batch for file in find_inputs([str(path)]) for batch in read_batches(file, reading)]
    return [parse_record(raw, b.format, reading)[0][0] for b in batches for _, raw in b.records]


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: json.dumps({"text": text}).encode(),
        lambda t: msgpack.packb({"text": t}),
    ],
)
def test_an_lmdb_store_is_read_in_the_order_of_its_numbers(encode, tmp_path):
    expected = [f"é {number}" for number in range(12)]
    write_lmdb(tmp_path, map(encode, expected))
    assert documents(tmp_path) == expected


def test_pickles_are_read_only_on_request(tmp_path):
    write_lmdb(tmp_path, [pickle.dumps({"text": "a"})])
    with pytest.raises(UsageError, match="--lmdb-values pickle"):
        documents(tmp_path)
    assert documents(tmp_path, lmdb_values="pickle") == ["a"]
