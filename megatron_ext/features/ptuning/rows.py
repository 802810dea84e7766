"""Texts and their classes, from JSONL, TSV or CSV as people save them.

A table may have a title, a header, empty rows and any of three delimiters. Those are worked out
from its content. Where a guess could train on the wrong column, the file is refused instead.
"""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from megatron_ext.errors import UsageError, print_notices
from megatron_ext.features.ptuning.options import TableOptions
from megatron_ext.files.text import json_lines, numbered_lines, read_text

_TEXT_NAMES = ("text", "sentence", "review", "content")
_LABEL_NAMES = ("label", "class", "category", "sentiment", "target")
_MOST_PROBLEMS = 10
_MOST_TITLE_ROWS = 10
# A cell in quotes can have line breaks or tabs. It has not both, or stray quotes could join rows.
_TAB_CELL = r'(?:"(?:[^"\t]|"")*+"(?![^\t\n])|"(?:[^"\n]|"")*+"(?![^\t\n])|[^\t\n]*)'
_TAB_CELLS = re.compile(rf"({_TAB_CELL})\t")
_TAB_ROW = re.compile(rf"({_TAB_CELL}(?:\t{_TAB_CELL})*)\n?")

Line = tuple[str, list[str]]
"""Where a row is, and its cells."""


@dataclass(frozen=True)
class Row:
    text: str
    label: int | None = None


class Classes:
    """`--classes`: the word for each class, and the labels that stand for it in a file.

    A class is given as WORD, or as VALUE=WORD if the file has another value for it.
    """

    def __init__(self, given: Sequence[str]) -> None:
        parts = [each.partition("=") for each in given]
        self.words = [(word or value).strip() for value, _, word in parts]
        self.by_value = {word.casefold(): number for number, word in enumerate(self.words)}
        if len(self.by_value) < max(2, len(given)) or "" in self.by_value:
            raise UsageError("--classes needs two or more words, all different.")

        named = [(value, number) for number, (value, _, word) in enumerate(parts) if word]
        aliases = {value.strip().casefold(): number for value, number in named}
        if len(aliases) < len(named):
            raise UsageError("--classes gives one value to two classes.")
        # Labels may also count the classes from 0, unless numbers already mean something else.
        if not aliases and not any(word.isdecimal() for word in self.words):
            aliases = {str(number): number for number in range(len(given))}
        self.by_value |= aliases

    def get(self, label: str) -> int | None:
        value = label.strip().casefold()
        if value not in self.by_value:
            # Spreadsheets, pandas and NumPy write 1 as 1.0 or 1.000e+00.
            with suppress(ValueError):
                value = str(float(value)).removesuffix(".0")
        return self.by_value.get(value)

    def __contains__(self, label: str) -> bool:
        return self.get(label) is not None


def read_rows(path: str, options: TableOptions, classes: Classes | None) -> list[Row]:
    """A file's rows. Without `classes`, labels are not looked for."""
    text = read_text(path)
    name = path.lower()
    if name.endswith((".jsonl", ".json", ".ndjson")) or text.lstrip().startswith('{"'):
        lines = list(_from_json(path, text, options, classes is not None))
    elif name.endswith(".txt") and classes is None:
        return [Row(line.strip()) for _, line in numbered_lines(text)]
    else:
        lines = _from_table(path, text, options, classes)

    rows = []
    problems = []
    for place, cells in lines:
        label = classes.get(cells[1]) if classes else None
        if classes and label is None:
            known = ", ".join(classes.by_value)
            problems.append(f"{place}: unknown label {cells[1][:40]!r}. The labels are: {known}.")
        elif not cells[0].strip():
            problems.append(f"{place} has no text.")
        rows.append(Row(cells[0].strip(), label))
    if problems:
        raise UsageError(*problems[:_MOST_PROBLEMS])
    if not rows:
        raise UsageError(f"{path} has no rows.")
    return rows


def _from_json(path: str, text: str, options: TableOptions, is_labelled: bool) -> Iterator[Line]:
    for place, record in json_lines(path, text):
        cells = [_field(record, options.text_column, _TEXT_NAMES, place)]
        if is_labelled:
            cells.append(_field(record, options.label_column, _LABEL_NAMES, place))
        yield place, cells


def _field(record: Any, chosen: str | None, usual: Sequence[str], place: str) -> str:
    """The value at the `chosen` key, or else at the first of the `usual` ones, in any case."""
    values = {}
    if isinstance(record, dict):
        values = {key.casefold(): value for key, value in record.items()}
    names = [chosen.casefold()] if chosen else usual
    value = next((values[name] for name in names if name in values), None)
    if not isinstance(value, str | int | float):
        raise UsageError(f'{place} has no "{names[0]}".')
    return str(value).encode(errors="replace").decode()  # Tokenizers refuse a lone surrogate.


def _split(path: str, text: str, delimiter: str) -> list[Line]:
    """The rows that are not empty. In tab-separated text, a stray quote is only a quote."""
    lines: list[Line] = []
    number = 1
    if delimiter == "\t":
        for row in _TAB_ROW.findall(text):
            cells = [_unquoted(cell) for cell in _TAB_CELLS.findall(row + "\t")]
            lines.append((f"{path}, line {number}", cells))
            number += row.count("\n") + 1
    else:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
        try:
            for cells in reader:
                lines.append((f"{path}, line {number}", cells))
                number = reader.line_num + 1
        except csv.Error as error:
            raise UsageError(f"{path}, line {number}: its quotes do not match.") from error
    return [(place, cells) for place, cells in lines if "".join(cells).strip()]


def _unquoted(cell: str) -> str:
    inside = cell[1:-1]
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == '"'
    if is_quoted and '"' not in inside.replace('""', ""):
        return inside.replace('""', '"')
    return cell


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _as_names(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _has_label(cells: list[str], classes: Classes | None) -> bool:
    return classes is not None and any(cell in classes for cell in cells)


def _delimiter(path: str, text: str, classes: Classes | None) -> str:
    """The delimiter that gives the first rows a header, or else labels, or else equal widths."""
    head = text[:65536]

    def fit(delimiter: str) -> tuple[bool, int, int]:
        quoting: Any = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
        rows = list(csv.reader(io.StringIO(head), delimiter=delimiter, quoting=quoting))
        rows = [_as_names(row) for row in rows if len(row) > 1 and _filled(row)]
        has_header = any(cell in _TEXT_NAMES for row in rows[:2] for cell in row)
        rows = [row for row in rows if _filled(row) > 1]
        labelled = sum(_has_label(row, classes) for row in rows)
        widths = Counter(map(len, rows))
        return has_header, labelled, max(widths.values(), default=0)

    if path.lower().endswith(".tsv") and classes is None:
        return "\t"
    return max("\t;,", key=fit)


def _is_header(cells: list[str], column_names: set[str], classes: Classes | None) -> bool:
    return bool(column_names & set(_as_names(cells))) and not _has_label(cells, classes)


def _count_title_rows(lines: list[Line], column_names: set[str], classes: Classes | None) -> int:
    """A title's rows have one cell each, and stand above a header or a wider table."""
    top = [cells for _, cells in lines[: _MOST_TITLE_ROWS + 1]]
    narrow = len(list(itertools.takewhile(lambda cells: _filled(cells) == 1, top)))
    # Only a table without labels can have a header of one cell.
    first_candidate = narrow if classes else 0
    for number in range(first_candidate, min(narrow + 1, len(top))):
        if _is_header(top[number], column_names, classes):
            return number
    # With no header, any further such row is more likely one that lacks its label.
    is_wide = sum(_filled(cells) > 1 for _, cells in lines) * 2 >= len(lines)
    return min(narrow, 1) if is_wide else 0


def _from_table(path: str, text: str, options: TableOptions, classes: Classes | None) -> list[Line]:
    """Each row's text and label."""
    chosen = [name.casefold() for name in (options.text_column, options.label_column) if name]
    known = {*_TEXT_NAMES, *_LABEL_NAMES, *(name for name in chosen if not name.isdecimal())}
    lines = _split(path, text, _delimiter(path, text, classes))
    title_rows = _count_title_rows(lines, known, classes)
    for place, cells in lines[:title_rows]:
        print_notices([f"{place}: left out {''.join(cells).strip()[:40]!r}, as a title."])
    lines = lines[title_rows:]
    if not lines:
        return []
    top_place, top_cells = lines[0]
    names = _as_names(top_cells)
    has_header = _is_header(top_cells, known, classes)
    width = max(number for number, name in enumerate(names, 1) if name)
    body = lines[1:] if has_header else lines

    def column(name: str | None, usual: Sequence[str], default: int) -> int:
        if name and name.isdecimal() and 1 <= int(name) <= width:
            return int(name) - 1
        candidates = [name.casefold()] if name else usual
        for candidate in candidates:
            if has_header and candidate in names:
                return names.index(candidate)
        if name:
            raise UsageError(f"{top_place} has no column {name}.")
        return default

    # Where no name says otherwise, the label is last, unless only the first cell looks like one.
    first = body[0][1] if body else top_cells
    label_leads = classes is not None and first[0] in classes and first[-1] not in classes
    label = column(options.label_column, _LABEL_NAMES, 0 if label_leads else width - 1)
    words = column(options.text_column, _TEXT_NAMES, 1 if label == 0 and width > 1 else 0)
    if classes and label == words:
        raise UsageError(f"{top_place} needs a text and a label, with a tab or a comma between.")

    rows = [(place, cells + [""] * width) for place, cells in body]
    for place, cells in rows:
        if _filled(cells[width:]):
            raise UsageError(f"{place} has more cells than the first row. Put its text in quotes.")
    is_named = options.text_column or (has_header and names[words] in _TEXT_NAMES)
    if not is_named:
        candidates = [number for number in range(width) if not classes or number != label]
        _require_most_text(path, rows, words, candidates)
    return [(place, [cells[words], cells[label]]) for place, cells in rows]


def _require_most_text(path: str, rows: list[Line], guess: int, columns: list[int]) -> None:
    """The first column often has ids, from which a classifier would learn nothing."""
    sizes = {number: sum(len(cells[number]) for _, cells in rows) for number in columns}
    longest = max(columns, key=sizes.__getitem__)
    if sizes[longest] > sizes[guess]:
        raise UsageError(
            f"{path}: no column is named text, and column {longest + 1} has more text than column "
            f"{guess + 1}. Choose one, as in --text-column {longest + 1}."
        )
    if len(rows) > 1 and all(cells[guess].strip().isdecimal() for _, cells in rows):
        raise UsageError(
            f"{path}: no column is named text, and column {guess + 1} holds only numbers. If they "
            f"are the texts, pass --text-column {guess + 1}."
        )
