"""classify gives a result for each row, on its whole text, or says which flag would."""

import csv
import gzip
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_ext.arguments.parser import build_tool_parser
from megatron_ext.errors import UsageError
from megatron_ext.features.ptuning.options import TableOptions
from megatron_ext.features.ptuning.rows import Classes, Row, read_rows

CLASSES = Classes(["bad", "good"])
REVIEWS = ["a joy", "not at all bad, I think", "fine acting, mostly"]
AS_LINES = "--file-format lines"


def texts(folder, name, content, flags=""):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    args = build_tool_parser("test", None, files=TableOptions).parse_args(flags.split())
    rows = read_rows(str(folder / name), TableOptions.from_args(args), None, CLASSES)
    return [row.text for row in rows]


@pytest.mark.parametrize(
    ("name", "content", "flags", "expected"),
    [
        ("a.csv", "\n".join(REVIEWS), "--header-line 0", None),
        ("a.csv", "tweet\ngood film\nbad film", "--header-line 1", ["good film", "bad film"]),
        ("a.csv", "good film\nbad film", "--header-line 0", ["good film", "bad film"]),
        ("a.csv", "one\ntwo\nreview\nend", "--header-line 0", ["one", "two", "review", "end"]),
        ("a.csv", "a, b\nc, content\nd, e", "--header-line 0", None),
        ("a.csv", "a;b\nc;d", AS_LINES, ["a;b", "c;d"]),
        ("a.csv", "text,n\na, b,\nc,1", AS_LINES, ["text,n", "a, b,", "c,1"]),
        ("a.csv", "good, so\nbad, no", AS_LINES, ["good, so", "bad, no"]),
        ("a.tsv", "a joy,1\ndull,0", "--file-format csv", ["a joy", "dull"]),
        ("a.csv", "text,label\na,1\nb,1\nTotal,2", "--header-line 1", ["a", "b", "Total"]),
        ("a.csv", "text,label\na,1\nBy the survey", "--header-line 1", ["a", "By the survey"]),
        ("a.csv", "```csv\ntext\na\n```", "--header-line 2", ["a", "```"]),
        ("a.txt", "```\na\n```", "--header-line 0", ["```", "a", "```"]),
        ("a.txt", "text\na, b", "--header-line 1", ["a, b"]),
        ("a.txt", "a\tb\nc\td", AS_LINES, ["a\tb", "c\td"]),
        ("a.tsv", "who,tweet\nann,a joy", "--file-format csv", None),
    ],
)
def test_an_ambiguous_file_names_a_flag_that_helps(name, content, flags, expected, tmp_path):
    with pytest.raises(UsageError, match=flags) as first:
        texts(tmp_path, name, content)
    if expected:
        assert texts(tmp_path, name, content, flags) == expected
    else:  # It has a second question.
        with pytest.raises(UsageError, match="--") as second:
            texts(tmp_path, name, content, flags)
        assert str(second.value) != str(first.value)


def test_unquoted_commas_in_one_column_never_cut_a_text(tmp_path):
    for rows in (REVIEWS, REVIEWS[1:], REVIEWS[::-1]):
        with pytest.raises(UsageError, match=AS_LINES):
            texts(tmp_path, "a.csv", "\n".join(rows), "--header-line 0")
        assert texts(tmp_path, "a.csv", "\n".join(rows), AS_LINES) == rows


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.csv", "text\nwarm; so\ndull; no\n", ""),
        ("a.csv", "# Exported: today\n# By: me, you\ntext,label\nwarm; so,1\ndull; no,0\n", ""),
        ("a.csv", "\ufefftext\nwarm; so\n\ufefftext\ndull; no\n", ""),
        ("a.csv", "7,warm; so\n8,dull; no\n", ""),
        ("a.csv", "tweet,label\nwarm; so,good\ndull; no,\n", ""),
        ("a.csv", "who,tweet\nann,warm; so\nbob,dull; no\n", "--text-column tweet"),
        ("a.tsv", "id,text\n1,warm; so\n2,dull; no\n", ""),
        ("a.tsv", "warm; so\t1\ndull; no\t0\n", ""),
        ("a.txt", "text\tlabel\nwarm; so\t1\ndull; no\t0\n", ""),
        ("a.txt", "\ufeffwarm; so\n\ufeffdull; no\n", ""),
        ("pipe", "warm; so\ndull; no\n", ""),
        ("a.csv.gz", gzip.compress(b"text\nwarm; so\ndull; no\n", mtime=0), ""),
    ],
)
def test_a_file_that_shows_its_form_needs_no_flag(name, content, flags, tmp_path):
    assert texts(tmp_path, name, content, flags) == ["warm; so", "dull; no"]


def test_a_note_says_how_the_results_line_up(tmp_path, capsys):
    assert texts(tmp_path, "a.csv", 'id,text\n1,"a\nb"\n,\n3,c\n') == ["a\nb", "c"]
    note = capsys.readouterr().err
    for fact in ("line 1 is the header", "column 2 of 2", "in 1 of the rows", "1 of the lines"):
        assert fact in note
    assert texts(tmp_path, "a.txt", "a\nb\n\n") == ["a", "b"]
    assert capsys.readouterr().err == ""


def test_a_cell_can_be_long(tmp_path):
    csv.field_size_limit(131_072)  # Python's default, which any import may have raised.
    long = "word, " * 30_000 + "end"
    assert texts(tmp_path, "a.csv", f'id,text\n1,short\n2,"{long}"\n') == ["short", long]


_TEXTS = st.lists(st.text('ab ,;"\t', min_size=1).filter(str.strip), min_size=1, max_size=4)


@given(_TEXTS, st.sampled_from(["a.csv", "a.tsv", "a.txt"]), st.booleans())
def test_a_typed_list_is_read_whole_or_refused(tmp_path_factory, lines, name, has_header):
    lines = [f"x{line}x" for line in lines]  # So that no line is a cell in quotes.
    content = "\n".join(["text", *lines] if has_header else lines)
    try:
        assert texts(tmp_path_factory.getbasetemp(), name, content) == lines
    except UsageError as error:
        assert re.search("--file-format|--header-line", str(error))


@given(_TEXTS, st.sampled_from(",;"))
def test_what_csv_writes_is_read_back(tmp_path_factory, rows, delimiter):
    writer = csv.writer(content := io.StringIO(), delimiter=delimiter)
    writer.writerows([("id", "text"), *enumerate(rows)])
    found = texts(tmp_path_factory.getbasetemp(), "a.csv", content.getvalue())
    assert found == [row.strip() for row in rows]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("# Exported: today\n# By: me, you\ntext,label\na,1\nb,0\n", {}),
        ("# Exported: today\n# By: me\na,1\nb,0\n", {}),
        ("\ufefftext,label\na,1\n\ufefftext,label\nb,0\n", {}),
        ("Survey, 2026\ntweet,mood\na,1\nb,0\n", {"header_line": 2}),
    ],
)
def test_what_surrounds_a_labelled_table(content, options, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    found = read_rows(str(tmp_path / "a.csv"), TableOptions(**options), CLASSES)
    assert found == [Row("a", 1), Row("b", 0)]


def test_a_total_is_not_trained_on(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\na,1\nb,0\nTotal,1\n")
    with pytest.raises(UsageError, match="line 4 looks like a total"):
        read_rows(str(tmp_path / "a.csv"), TableOptions(), CLASSES)
