"""Texts and their classes, from JSONL, a table or a list, as people save them."""

import math
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from megatron_ext.errors import UsageError
from megatron_ext.features.ptuning.labelled import read_labelled
from megatron_ext.features.ptuning.options import TableOptions
from megatron_ext.features.ptuning.tables import LABEL_NAMES, TEXT_NAMES
from megatron_ext.features.ptuning.unlabelled import read_unlabelled
from megatron_ext.files.compression import format_suffix
from megatron_ext.files.data_files import read_data
from megatron_ext.files.records import JSON_OPENING, JSONL_SUFFIXES, json_lines

_MOST_PROBLEMS = 10

Entry = tuple[str, list[str]]
"""Where a row is, and its text and any label."""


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

    def __contains__(self, label: object) -> bool:
        return self.get(str(label)) is not None


def read_rows(
    path: str, options: TableOptions, classes: Classes | None, unread_labels: Container[str] = ()
) -> list[Row]:
    """A file's rows. Without `classes`, labels are not read, but it may have `unread_labels`."""
    text = read_data(path)
    is_json = format_suffix(path) in JSONL_SUFFIXES or JSON_OPENING.match(text)
    if options.file_format == "jsonl" or (is_json and not options.file_format):
        lines = list(_from_json(path, text, options, classes is not None))
    elif classes:
        lines = [(each.place, each.cells) for each in read_labelled(path, text, options, classes)]
    else:
        found = read_unlabelled(path, text, options, unread_labels)
        lines = [(each.place, each.cells) for each in found]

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
    if problems and problems[0].startswith(f"{path}, line 1:") and not is_json:
        problems[0] += " If that row is the header, name its line with --header-line."
    if problems:
        raise UsageError(*problems[:_MOST_PROBLEMS])
    if not rows:
        raise UsageError(f"{path} has no rows.")
    return rows


def _from_json(path: str, text: str, options: TableOptions, is_labelled: bool) -> Iterator[Entry]:
    if options.header_line:
        raise UsageError(f"{path} is read as JSONL, which has no --header-line.")
    for place, record in json_lines(path, text):
        cells = [_field(record, options.text_column, TEXT_NAMES, place)]
        if is_labelled:
            cells.append(_field(record, options.label_column, LABEL_NAMES, place))
        yield place, cells


def _field(record: Any, chosen: str | None, usual: Sequence[str], place: str) -> str:
    """The value at the `chosen` key, or else at the first of the `usual` ones, in any case."""
    values = {}
    if isinstance(record, dict):
        values = {key.casefold(): value for key, value in record.items()}
    names = [chosen.casefold()] if chosen else usual
    value = next((values[name] for name in names if name in values), None)
    is_missing = isinstance(value, float) and math.isnan(value)  # As pandas has an empty cell.
    if is_missing or not isinstance(value, str | int | float):
        flag = "--text-column" if usual is TEXT_NAMES else "--label-column"
        raise UsageError(f'{place} has no "{names[0]}". {flag} names another key.')
    return str(value).encode(errors="replace").decode()  # Tokenizers refuse a lone surrogate.
