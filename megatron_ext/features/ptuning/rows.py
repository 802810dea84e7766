"""Texts and their classes, from JSONL, TSV or CSV as people save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_ext.arguments.tuning_options import TableOptions
from megatron_ext.errors import UsageError
from megatron_ext.files.text import json_lines, numbered_lines, read_text

_TEXT_NAMES = ("text", "sentence", "review", "content")
_LABEL_NAMES = ("label", "class", "category", "sentiment", "target")
_MOST_PROBLEMS = 10
# A cell in quotes can have line breaks. It has no tab, so stray quotes cannot join two rows.
_TAB_CELL = r'(?:"(?:[^"\t]|"")*+"(?![^\t\n])|[^\t\n]*)'
_TAB_ROW = re.compile(rf"({_TAB_CELL}(?:\t{_TAB_CELL})*)\n?")

Line = tuple[str, list[str]]
"""Where a row is, and its cells."""


@dataclass(frozen=True)
class Row:
    text: str
    label: int | None = None


class Classes:
    def __init__(self, given: Sequence[str]) -> None:
        pairs = [each.partition("=") for each in given]
        self.words = [(word or value).strip() for value, _, word in pairs]
        self.by_value = {word.casefold(): number for number, word in enumerate(self.words)}
        if len(self.by_value) < max(2, len(given)) or "" in self.by_value:
            raise UsageError("--classes needs two or more words, all different.")
        named = {value.strip().casefold(): n for n, (value, _, word) in enumerate(pairs) if word}
        if len(named) < sum(bool(word) for *_, word in pairs):
            raise UsageError("--classes gives one value to two classes.")
        by_place = not named and not any(word.isdecimal() for word in self.words)
        self.by_value |= {str(n): n for n in range(len(given))} if by_place else named

    def get(self, label: str) -> int | None:
        value = label.strip().casefold()
        return self.by_value.get(value, self.by_value.get(value.removesuffix(".0")))


def read_rows(path: str, options: TableOptions, classes: Classes | None) -> list[Row]:
    """Without `classes`, labels are not looked for."""
    text, name = read_text(path), path.lower()
    if name.endswith((".jsonl", ".json", ".ndjson")) or text.lstrip().startswith('{"'):
        pairs = list(_from_json(path, text, options, classes is not None))
    elif name.endswith(".txt") and classes is None:
        return [Row(line.strip()) for _, line in numbered_lines(text)]
    else:
        pairs = list(_from_table(path, text, options, classes))
    rows, problems = [], []
    for place, cells in pairs:
        label = classes.get(cells[1]) if classes else None
        if classes and label is None:
            known = ", ".join(classes.by_value)
            problems.append(f"{place}: unknown label {cells[1][:40]!r}. The labels are: {known}.")
        elif not cells[0].strip():
            problems.append(f"{place} has no text.")
        rows.append(Row(cells[0].strip(), label))
    if problems or not rows:
        raise UsageError(*problems[:_MOST_PROBLEMS] or [f"{path} has no rows."])
    return rows


def _from_json(path: str, text: str, options: TableOptions, is_labelled: bool) -> Iterator[Line]:
    wanted = [(options.text_column, _TEXT_NAMES), (options.label_column, _LABEL_NAMES)]
    for place, record in json_lines(path, text):
        values = {k.casefold(): v for k, v in record.items()} if isinstance(record, dict) else {}
        cells = []
        for chosen, usual in wanted[: 1 + is_labelled]:
            names = [chosen.casefold()] if chosen else usual
            value = next((values[name] for name in names if name in values), None)
            if not isinstance(value, str | int | float):
                raise UsageError(f'{place} has no "{names[0]}".')
            cells.append(str(value).encode(errors="replace").decode())
        yield place, cells


def _split(path: str, text: str, delimiter: str) -> list[Line]:
    """The rows that are not empty. In tab-separated text, a stray quote is only a quote."""
    lines: list[Line] = []
    if delimiter == "\t":
        number = 1
        for row in _TAB_ROW.findall(text):
            lines.append((f"{path}, line {number}", [_unquoted(c) for c in row.split("\t")]))
            number += row.count("\n") + 1
    else:
        reader, number = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True), 1
        try:
            for cells in reader:
                lines.append((f"{path}, line {number}", cells))
                number = reader.line_num + 1
        except csv.Error as error:
            raise UsageError(f"{path}, line {number}: its quotes do not match.") from error
    return [(place, cells) for place, cells in lines if "".join(cells).strip()]


def _unquoted(cell: str) -> str:
    is_quoted = (
        len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")
    )
    return cell[1:-1].replace('""', '"') if is_quoted else cell


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _delimiter(path: str, text: str, classes: Classes | None) -> str:
    """The one with which the first rows have a header, labels, or else the same cells."""
    head = text[:65536]

    def fit(delimiter: str) -> tuple[bool, int, int]:
        quoting: Any = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
        rows = list(csv.reader(io.StringIO(head), delimiter=delimiter, quoting=quoting))
        rows = [[cell.strip().casefold() for cell in row] for row in rows if _filled(row) > 1]
        has_header = any(cell in _TEXT_NAMES for row in rows[:2] for cell in row)
        labels = [classes and any(classes.get(cell) is not None for cell in row) for row in rows]
        widths = Counter(map(len, rows))
        return has_header, labels.count(True), max(widths.values(), default=0)

    if path.lower().endswith(".tsv") and classes is None:
        return "\t"
    return max("\t;,", key=fit)


def _from_table(
    path: str, text: str, options: TableOptions, classes: Classes | None
) -> Iterator[Line]:
    lines = _split(path, text, _delimiter(path, text, classes))
    is_wide = sum(_filled(cells) > 1 for _, cells in lines) * 2 >= len(lines)
    chosen = [name.casefold() for name in (options.text_column, options.label_column) if name]
    known = {*_TEXT_NAMES, *_LABEL_NAMES, *(name for name in chosen if not name.isdecimal())}
    if is_wide and len(lines) > 1 and _filled(lines[0][1]) == 1:
        is_only_column = classes is None and "".join(lines[0][1]).strip().casefold() in known
        lines = lines if is_only_column else lines[1:]  # Otherwise it is a title.
    if not lines:
        return
    names = [cell.strip().casefold() for cell in lines[0][1]]
    has_label = classes and any(classes.get(name) is not None for name in names)
    has_header = bool(known & set(names)) and not has_label
    width = max(number for number, name in enumerate(names, 1) if name)

    def column(name: str | None, usual: Sequence[str], default: int) -> int:
        if name and name.isdecimal() and 1 <= int(name) <= width:
            return int(name) - 1
        found = [names.index(n) for n in ([name.casefold()] if name else usual) if n in names]
        if name and not (found and has_header):
            raise UsageError(f"{lines[0][0]} has no column {name}.")
        return found[0] if found and has_header else default

    first = lines[min(has_header, len(lines) - 1)][1]
    leads = classes and classes.get(first[0]) is not None and classes.get(first[-1]) is None
    label = column(options.label_column, _LABEL_NAMES, 0 if leads else width - 1)
    words = column(options.text_column, _TEXT_NAMES, 1 if label == 0 and width > 1 else 0)
    if classes and label == words:
        raise UsageError(f"{lines[0][0]} needs a text and a label, with a tab or a comma between.")
    rows = [(place, cells + [""] * width) for place, cells in lines[has_header:]]
    for place, cells in rows:
        if _filled(cells[width:]):
            raise UsageError(f"{place} has more cells than the first row. Put its text in quotes.")
    if not (options.text_column or (has_header and names[words] in _TEXT_NAMES)):
        _require_most_text(
            path, rows, words, [n for n in range(width) if not classes or n != label]
        )
    yield from ((place, [cells[words], cells[label]]) for place, cells in rows)


def _require_most_text(path: str, rows: list[Line], guess: int, columns: list[int]) -> None:
    """The first column often has ids, from which a classifier would learn nothing."""
    sizes = {number: sum(len(cells[number]) for _, cells in rows) for number in columns}
    if sizes[longest := max(columns, key=sizes.__getitem__)] > sizes[guess]:
        raise UsageError(
            f"{path}: no column is named text, and column {longest + 1} has more text than column "
            f"{guess + 1}. Choose one, as in --text-column {longest + 1}."
        )
