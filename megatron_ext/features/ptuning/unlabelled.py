"""The text of each row of a table or a list.

With no label to check a row by, anything passes for a text. So only what the file shows is taken
for granted, whatever is left out gets a note, and each other question is put to the user.
"""

from collections.abc import Container
from dataclasses import replace

from megatron_ext.errors import UsageError, print_notices
from megatron_ext.features.ptuning import tables
from megatron_ext.features.ptuning.options import TableOptions
from megatron_ext.features.ptuning.tables import TEXT_NAMES, Line
from megatron_ext.files.compression import format_suffix

_BY_SUFFIX = {".csv": "csv", ".tsv": "tsv"}
_AS_LINES = "--file-format lines to take each line whole"


def read_unlabelled(
    path: str, text: str, options: TableOptions, labels: Container[str]
) -> list[Line]:
    """`labels` are never read. They only show that a column holds no texts."""
    form = options.file_format or _evident_format(path, text, options, labels)
    lines = tables.split(path, text, form)
    if not lines:
        return []
    header_line = options.header_line
    if header_line is None:
        header = _evident_header(lines, form, options, labels)
        tables.refuse_surroundings(lines, header)
        header_line = header.number if header else 0
        tables.leave_out([line for line in lines if line.number < header_line], "a title")
    lines = tables.from_header_line(path, lines, header_line)
    top = lines[0]
    body = tables.below_header(lines) if header_line else lines
    if not body:
        return []
    _require_even_rows(top, body, allows_short=options.header_line is not None)
    column = tables.find_column(top, header_line > 0, options.text_column, TEXT_NAMES)
    if column is None:
        column = _only_text_column(top, body, labels)
    print_notices(_account(top, body, column))
    return [replace(line, cells=[line.cell(column)]) for line in body]


def _evident_format(path: str, text: str, options: TableOptions, labels: Container[str]) -> str:
    by_name = _BY_SUFFIX.get(format_suffix(path), "lines")
    # The name's delimiter comes first, and so wins a tie.
    forms = sorted(tables.DELIMITERS, key=lambda form: form != by_name)
    samples = {form: tables.first_rows(path, text, form) for form in forms}
    headers = {form: _named_header(lines, options) for form, lines in samples.items()}
    widths = {form: len(header.cells) for form, header in headers.items() if header}
    if widths:
        widest = max(widths, key=widths.__getitem__)
        # A header of one cell shows no delimiter. Whatever else is in a row is then its text.
        return widest if widths[widest] > 1 else by_name

    even = [form for form in forms if _has_even_columns(samples[form])]
    with_values = [form for form in even if all(_has_value(n, labels) for n in samples[form])]
    if "tsv" in with_values:
        return "tsv"
    if by_name in even:
        return by_name
    if by_name == "lines" and not options.text_column:
        # Commas are usual in a list of texts. A tab or a label in every line is not.
        even = [form for form in even if form == "tsv" or form in with_values]
    if even:
        raise UsageError(
            f"{path}: every row has as many of {tables.DELIMITERS[even[0]]!r}. Pass --file-format "
            f"{even[0]} if that parts columns, or {_AS_LINES}."
        )
    return by_name


def _has_even_columns(lines: list[Line]) -> bool:
    widths = {len(line.cells) for line in lines}
    return len(lines) > 1 and len(widths) == 1 and widths != {1}


def _named_header(lines: list[Line], options: TableOptions) -> Line | None:
    """The first row that names a known column, or that --header-line names."""
    known = tables.column_names(options)
    if options.header_line is None:
        candidates = lines[: tables.MOST_TITLE_ROWS + 1]
    else:
        candidates = [line for line in lines if line.number == options.header_line]
    return next((line for line in candidates if known & set(line.names)), None)


def _evident_header(
    lines: list[Line], form: str, options: TableOptions, labels: Container[str]
) -> Line | None:
    header = _named_header(lines, options)
    first = lines[0]
    if header is None:
        tables.refuse_surroundings(lines, None)
        is_data = first.filled > 1 and _has_value(first, labels) and not _all_values(first, labels)
        if form == "lines" or is_data:
            return None
        raise UsageError(
            f"{first.place}: is {first.excerpt} a header? Pass --header-line {first.number} if it "
            "is, or --header-line 0 if the file has none."
        )
    above = lines[: lines.index(header)]
    if form != "lines" and _are_titles(above, header):
        return header
    if not above and options.text_column:
        return header
    raise UsageError(
        f"{header.place}: is {header.excerpt} a header? Pass --header-line {header.number} to "
        "read only what is below it, or --header-line 0 if the file has none."
    )


def _are_titles(above: list[Line], header: Line) -> bool:
    """Whether these rows are unlike those of the table: marked, narrower, or set apart."""
    unmarked = [line for line in above if not line.cells[0].startswith(("#", "sep="))]
    if not unmarked:
        return True
    if header.filled > 1:
        return all(line.filled == 1 for line in unmarked)
    return len(unmarked) == 1 and unmarked[0].number + 1 < header.number


def _is_value(cell: str, labels: Container[str]) -> bool:
    """A label, or a number such as an id."""
    try:
        float(cell)
    except ValueError:
        return cell in labels
    return True


def _has_value(line: Line, labels: Container[str]) -> bool:
    return any(_is_value(cell, labels) for cell in line.cells)


def _all_values(line: Line, labels: Container[str]) -> bool:
    return all(_is_value(cell, labels) for cell in line.cells if cell.strip())


def _require_even_rows(top: Line, body: list[Line], allows_short: bool) -> None:
    """A delimiter inside a text cuts it, and shows only as one more cell, even an empty one."""
    width = top.width
    usual = max(len(top.cells), min(len(line.cells) for line in body))
    for line in body:
        if line.width > width or len(line.cells) > usual:
            raise UsageError(
                f"{line.place} has more cells than the first row. Put its text in quotes, or pass "
                f"{_AS_LINES}."
            )
        if len(line.cells) < width and not allows_short:
            number = 0 if top is body[0] else top.number
            raise UsageError(
                f"{line.place} has fewer cells than the first row. Remove it if it is a note, or "
                f"pass --header-line {number} to read it too."
            )


def _only_text_column(top: Line, body: list[Line], labels: Container[str]) -> int:
    if top.width == 1:
        return 0
    with_words = [
        column
        for column in range(top.width)
        if not all(_is_value(line.cell(column).strip() or "0", labels) for line in body)
    ]
    # In prose a space follows each comma, as in "good, but long".
    is_prose = any(cell.startswith(" ") for line in body for cell in line.cells[1:])
    if len(with_words) == 1 and not is_prose:
        return with_words[0]
    longest = max(range(top.width), key=lambda n: sum(len(line.cell(n)) for line in body))
    raise UsageError(
        f"{top.place} has {top.width} columns, and none is named text. Choose one, as in "
        f"--text-column {longest + 1}, or pass {_AS_LINES}."
    )


def _account(top: Line, body: list[Line], column: int) -> list[str]:
    """How the results line up with the file, unless there is one for each whole line."""
    facts = []
    if top is not body[0]:
        facts.append(f"line {top.number} is the header")
    if top.width > 1:
        facts.append(f"the texts are column {column + 1} of {top.width}")
    breaks = [sum(cell.count("\n") for cell in line.cells) for line in body]
    if any(breaks):
        facts.append(f"quotes join several lines in {sum(map(bool, breaks)):,} of the rows")
    start = body[0].number if top is not body[0] else 1
    if gaps := body[-1].number - start + 1 - len(body) - sum(breaks[:-1]):
        facts.append(f"{gaps:,} of the lines hold no text and get no result")
    return [f"{top.path}: {'; '.join(facts)}."] if facts else []
