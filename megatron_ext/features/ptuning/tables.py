"""A table's rows and cells, and what tells a header, a title and a footer from the other rows."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

from megatron_ext.errors import UsageError, print_notices
from megatron_ext.features.ptuning.options import TableOptions
from megatron_ext.files.records import MARKDOWN_FENCE

TEXT_NAMES = ("text", "sentence", "review", "content")
LABEL_NAMES = ("label", "class", "category", "sentiment", "target")
DELIMITERS = {"tsv": "\t", "semicolons": ";", "csv": ","}
"""By --file-format."""
MOST_TITLE_ROWS = 10

_LONGEST_CELL = 2**31 - 1
_TOTAL = re.compile(r"((grand |sub)?totals?|sum)\b[\W\d]*(rows?)?|\(?\d+ rows?\)?", re.IGNORECASE)
# A cell in quotes can have line breaks or tabs. It has not both, or stray quotes could join rows.
_TAB_CELL = r'(?:"(?:[^"\t]|"")*+"(?![^\t\n])|"(?:[^"\n]|"")*+"(?![^\t\n])|[^\t\n]*)'
_TAB_CELLS = re.compile(rf"({_TAB_CELL})\t")
_TAB_ROW = re.compile(rf"({_TAB_CELL}(?:\t{_TAB_CELL})*)\n?")


@dataclass(frozen=True)
class Line:
    """A row of a file. `number` is the line on which it starts."""

    path: str
    number: int
    cells: list[str]

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.number}"

    @property
    def names(self) -> list[str]:
        """Its cells, as the names of columns."""
        return [cell.strip().casefold() for cell in self.cells]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def width(self) -> int:
        """Up to its last cell that is not empty."""
        return max(number for number, name in enumerate(self.names, 1) if name)

    @property
    def excerpt(self) -> str:
        return repr(" ".join(self.cells).strip()[:40])

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def split(path: str, text: str, form: str, strict: bool = True) -> list[Line]:
    """The rows that are not empty. In tab-separated text, a stray quote is only a quote."""
    lines = []
    number = 1
    if form == "lines":
        lines = [Line(path, n, [line]) for n, line in enumerate(text.split("\n"), 1)]
    elif form == "tsv":
        for row in _TAB_ROW.findall(text):
            cells = [_unquoted(cell) for cell in _TAB_CELLS.findall(row + "\t")]
            lines.append(Line(path, number, cells))
            number += row.count("\n") + 1
    else:
        csv.field_size_limit(_LONGEST_CELL)
        reader = csv.reader(io.StringIO(text), delimiter=DELIMITERS[form], strict=strict)
        try:
            for cells in reader:
                lines.append(Line(path, number, cells))
                number = reader.line_num + 1
        except csv.Error as error:
            raise UsageError(
                f"{path}, line {number}: its quotes do not match. Double each quote inside a text, "
                "or name another --file-format."
            ) from error
    return [line for line in lines if line.filled]


def first_rows(path: str, text: str, form: str) -> list[Line]:
    """Enough to judge whether the file has this format."""
    size = 2**16
    lines = split(path, text[:size], form, strict=False)
    return lines[:-1] if len(text) > size and len(lines) > 1 else lines  # The last may be cut.


def _unquoted(cell: str) -> str:
    inside = cell[1:-1]
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == '"'
    if is_quoted and '"' not in inside.replace('""', ""):
        return inside.replace('""', '"')
    return cell


def column_names(options: TableOptions) -> set[str]:
    """Those by which a header is known."""
    chosen = [name.casefold() for name in (options.text_column, options.label_column) if name]
    return {*TEXT_NAMES, *LABEL_NAMES, *(name for name in chosen if not name.isdecimal())}


def find_column(top: Line, is_header: bool, chosen: str | None, usual: Sequence[str]) -> int | None:
    """The `chosen` column, or else the first with one of the `usual` names."""
    if chosen and chosen.isdecimal() and 1 <= int(chosen) <= top.width:
        return int(chosen) - 1
    for name in [chosen.casefold()] if chosen else usual:
        if is_header and name in top.names:
            return top.names.index(name)
    if chosen:
        raise UsageError(f"{top.place} has no column {chosen}.")
    return None


def from_header_line(path: str, lines: list[Line], number: int) -> list[Line]:
    """The rows from --header-line on."""
    kept = [line for line in lines if line.number >= number]
    if number and not (kept and kept[0].number == number):
        raise UsageError(f"--header-line {number}: no row of {path} starts on that line.")
    return kept


def leave_out(lines: list[Line], what: str) -> None:
    print_notices([f"{line.place}: left out {line.excerpt}, as {what}." for line in lines])


def below_header(lines: list[Line]) -> list[Line]:
    """The rows after the first. Files that were joined repeat their header."""
    header = lines[0].names
    leave_out([line for line in lines[1:] if line.names == header], "the header again")
    return [line for line in lines[1:] if line.names != header]


def refuse_surroundings(lines: list[Line], header: Line | None) -> None:
    """A fence or a total would pass for a text."""
    way_out = f"Remove it. If it is a text, pass --header-line {header.number if header else 0}."
    for line in lines[:1] + lines[-1:]:
        if MARKDOWN_FENCE.fullmatch("".join(line.cells)):
            raise UsageError(f"{line.place} is a Markdown fence. {way_out}")
    if len(lines) > 1 and _TOTAL.fullmatch(" ".join(lines[-1].names).strip()):
        raise UsageError(f"{lines[-1].place} looks like a total. {way_out}")
