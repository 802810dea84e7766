"""The text and the label of each row of a table.

The labels show which delimiter and which header are right: a wrong one leaves a row without its
label. Where a guess could train on the wrong column, the file is refused.
"""

import itertools
from collections import Counter
from collections.abc import Container
from dataclasses import replace

from megatron_ext.errors import UsageError
from megatron_ext.features.ptuning import tables
from megatron_ext.features.ptuning.options import TableOptions
from megatron_ext.features.ptuning.tables import LABEL_NAMES, TEXT_NAMES, Line


def read_labelled(
    path: str, text: str, options: TableOptions, labels: Container[str]
) -> list[Line]:
    form = options.file_format or max(
        tables.DELIMITERS, key=lambda form: _fit(tables.first_rows(path, text, form), labels)
    )
    if form == "lines":
        raise UsageError("--file-format lines has no labels. Choose csv, semicolons, tsv or jsonl.")
    lines = tables.split(path, text, form)
    known = tables.column_names(options)
    if options.header_line is None:
        title_rows = _count_title_rows(lines, known, labels)
        tables.leave_out(lines[:title_rows], "a title")
        lines = lines[title_rows:]
        has_header = bool(lines) and _is_header(lines[0], known, labels)
        tables.refuse_surroundings(lines, lines[0] if has_header else None)
    else:
        lines = tables.from_header_line(path, lines, options.header_line)
        has_header = options.header_line > 0
    body = tables.below_header(lines) if has_header else lines
    if not body:
        return []

    top = lines[0]
    label = tables.find_column(top, has_header, options.label_column, LABEL_NAMES)
    named = tables.find_column(top, has_header, options.text_column, TEXT_NAMES)
    if label is None:
        # The label is last, unless only the first cell looks like one.
        leads = body[0].cells[0] in labels and body[0].cells[-1] not in labels
        label = 0 if leads else top.width - 1
    first_other = 1 if label == 0 and top.width > 1 else 0
    words = first_other if named is None else named
    if label == words:
        raise UsageError(
            f"{top.place} needs a text and a label, with a tab or a comma between. If it is part "
            "of a title, remove it, or name the header's line with --header-line."
        )
    width = top.width
    for line in body:
        if line.width > width:
            raise UsageError(
                f"{line.place} has more cells than the first row. Put its text in quotes."
            )
    if named is None:
        _require_most_text(path, body, words, [n for n in range(width) if n != label])
    return [replace(line, cells=[line.cell(words), line.cell(label)]) for line in body]


def _has_label(line: Line, labels: Container[str]) -> bool:
    return any(cell in labels for cell in line.cells)


def _fit(lines: list[Line], labels: Container[str]) -> tuple[bool, int, int]:
    """The best delimiter gives the first rows a header, or else labels, or else equal widths."""
    lines = [line for line in lines if len(line.cells) > 1]
    has_header = any(name in TEXT_NAMES for line in lines[:2] for name in line.names)
    lines = [line for line in lines if line.filled > 1]
    labelled = sum(_has_label(line, labels) for line in lines)
    widths = Counter(len(line.cells) for line in lines)
    return has_header, labelled, max(widths.values(), default=0)


def _is_header(line: Line, known: set[str], labels: Container[str]) -> bool:
    return bool(known & set(line.names)) and not _has_label(line, labels)


def _count_title_rows(lines: list[Line], known: set[str], labels: Container[str]) -> int:
    """A title's rows have one cell each or start with #, and stand above a header or a table."""

    def may_be_title(line: Line) -> bool:
        return line.filled == 1 or (line.cells[0].startswith("#") and not _has_label(line, labels))

    top = lines[: tables.MOST_TITLE_ROWS + 1]
    titles = len(list(itertools.takewhile(may_be_title, top)))
    for number, line in enumerate(top[: titles + 1]):
        if line.filled > 1 and _is_header(line, known, labels):
            return number
    # With no header, any further row but a comment is more likely one that lacks its label.
    comments = len(list(itertools.takewhile(lambda line: line.cells[0].startswith("#"), top)))
    rest = lines[min(titles, comments) :]
    is_wide = sum(line.filled > 1 for line in rest) * 2 >= len(rest)
    return min(titles, max(1, comments)) if is_wide else 0


def _require_most_text(path: str, rows: list[Line], guess: int, columns: list[int]) -> None:
    """The first column often has ids, from which a classifier would learn nothing."""
    sizes = {number: sum(len(row.cell(number)) for row in rows) for number in columns}
    longest = max(columns, key=sizes.__getitem__)
    if sizes[longest] > sizes[guess]:
        raise UsageError(
            f"{path}: no column is named text, and column {longest + 1} has more text than column "
            f"{guess + 1}. Choose one, as in --text-column {longest + 1}."
        )
    if len(rows) > 1 and all(row.cell(guess).strip().isdecimal() for row in rows):
        raise UsageError(
            f"{path}: no column is named text, and column {guess + 1} holds only numbers. If they "
            f"are the texts, pass --text-column {guess + 1}."
        )
