"""Pairs and prompts, in the forms that people have them."""

import csv
import json

import pytest
import transformers
from megatron.training.config import TokenizerConfig

from megatron_ext.data.tokenizers.registry import build_tokenizer
from megatron_ext.errors import UsageError
from megatron_ext.features.alignment.rows import PairReader, PromptReader
from megatron_ext.preprocess.options import ConversationOptions
from tests.features.alignment.tiny import write_rows

ASKED = [{"role": "user", "content": "ok?"}]
YES, NO = ([{"role": "assistant", "content": text}] for text in ("aye", "nay"))


@pytest.fixture(scope="module")
def read(files):
    config = TokenizerConfig(
        tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(files / "source")
    )
    tokenizer = build_tokenizer(config)
    decode = transformers.AutoTokenizer.from_pretrained(files / "source").decode

    def texts(kind, path, is_plain=False, columns=None):
        """The file, and each example's text with its answer."""
        reader = kind(tokenizer, ConversationOptions(data_columns=columns), None, is_plain)
        (file,) = reader.open(str(path))
        examples = [file[number] for number in range(len(file))]
        return file, [(decode(x.tokens).strip(), decode(x.tokens[x.is_answer])) for x in examples]

    return texts


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "chosen": YES, "rejected": NO},
        {"prompt": "ok?", "chosen": "aye", "rejected": "nay"},
        {"chosen": ASKED + YES, "rejected": ASKED + NO},
        {"prompt": "ok?", "chosen": ASKED + YES, "rejected": ASKED + NO},
        {"prompt": "ok?", "chosen": ASKED + YES, "rejected": ASKED + NO, "messages": ASKED + YES},
        {"prompt": "ok?", "chosen": "aye", "rejected": "nay", "response": "other"},
        {"messages": ASKED + YES, "rejected_response": "nay"},
        {"messages": ASKED + YES, "rejected_messages": ASKED + NO},
        {"instruction": "ok?", "input": "", "chosen": "aye", "rejected": "nay"},
        {
            "conversations": [{"from": "human", "value": "ok?"}],
            "chosen": {"from": "gpt", "value": "aye"},
            "rejected": {"from": "gpt", "value": "nay"},
        },
    ],
)
def test_each_form_of_a_pair_gives_the_same_tokens(row, read, tmp_path):
    expected = [(f"u:ok?<|end|> a:{text}<|end|>", f"{text}<|end|>") for text in ("aye", "nay")]
    assert read(PairReader, write_rows(tmp_path / "a.jsonl", [row]))[1] == expected
    with open(tmp_path / "a.csv", "w", newline="", encoding="utf-8-sig") as file:
        cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]
        csv.writer(file).writerows([[*row, "margin"], [*cells, "0.5"]])
    file, found = read(PairReader, tmp_path / "a.csv")
    assert found == expected and file.extra(0) == 0.5


def test_texts_without_a_prompt_are_split_where_they_part(read, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"good": "It is blue", "bad": "It is not"}])
    empty = write_rows(tmp_path / "b.jsonl", [{"prompt": "", "chosen": "a", "rejected": "b"}])
    assert "1 of 1 rows have no prompt" in " ".join(read(PairReader, empty)[0].notes())
    _, found = read(PairReader, path, columns=["chosen=good", "rejected=bad"])
    assert found == [("It is blue<eos>", " blue<eos>"), ("It is not<eos>", " not<eos>")]


def test_only_the_last_of_several_turns_counts(read, tmp_path):
    rows = [{"chosen": [*ASKED, *NO, *ASKED, *YES], "rejected": [*ASKED, *NO, *ASKED, *NO]}]
    rows.append({"prompt": "same", "chosen": "a", "rejected": "a"})
    file, found = read(PairReader, write_rows(tmp_path / "a.jsonl", rows))
    assert [answer for _, answer in found] == ["aye<|end|>", "nay<|end|>"]
    assert "1 of 2 rows have the same answer" in " ".join(file.notes())


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"prompt": "ok?"}, "u:ok?<|end|> a:"),
        ({"prompt": ASKED, "system": "Be"}, "s:Be<|end|> u:ok?<|end|> a:"),
        ({"messages": ASKED + YES}, "u:ok?<|end|> a:"),
        ({"instruction": "c", "history": [["a", "b"]]}, "u:a<|end|> a:b<|end|> u:c<|end|> a:"),
        ({"instruction": "ok?", "input": "so"}, "u:ok?\nso<|end|> a:"),
    ],
)
def test_a_prompt_keeps_its_other_columns(row, text, read, tmp_path):
    more = {"reward_model": {"ground_truth": "é"}}
    file, found = read(PromptReader, write_rows(tmp_path / "a.jsonl", [row | more] * 2))
    assert found == [(text, "")] * 2
    assert file.extra(1)["place"] == "line 2" and file.extra(1)["columns"].items() >= more.items()


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        (PairReader, {"prompt": "a", "completion": "b"}, 'needs "chosen" and "rejected"'),
        (PairReader, {"chosen": "a", "rejected": "b", "margin": "big"}, "not a number"),
        (PairReader, {"chosen": YES, "rejected": []}, "must be a text"),
        (
            PairReader,
            {"chosen": ASKED + YES, "rejected": [{"role": "user", "content": "no?"}, *NO]},
            "differ before an answer",
        ),
        (PairReader, {"question": "q", "chosen": "a", "rejected": "b"}, "prompt=question"),
        (PromptReader, {"question": "a"}, "It has 'question'; --data-columns"),
        (PromptReader, {"prompt": {"a": 1}}, "must be a text"),
    ],
)
def test_a_bad_row_is_named(kind, row, message, read, tmp_path):
    with pytest.raises(UsageError, match=f"line 1: .*{message}"):
        read(kind, write_rows(tmp_path / "a.jsonl", [row]))
