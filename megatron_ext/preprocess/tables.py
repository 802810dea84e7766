"""Records that are not lines: those of JSON arrays, CSV, Parquet and LMDB, in bounded memory."""

import csv
import itertools
import json
import pickle
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from megatron_ext.errors import UsageError, print_notices, require
from megatron_ext.files.records import InvalidRecord

Records = Iterator[tuple[int, Any, int]]
"""Each record, between its line or row number and its length in characters."""

_BLOCK = 2**18
_SPACE = re.compile(r"\s*")
_MOST_TITLE_LINES = 10
_LMDB_METADATA = re.compile(rb"__\w+__|length|num[-_]samples")


class _JSONStream:
    def __init__(self, text: TextIO, limit: int) -> None:
        self.text = text
        self.limit = limit
        self.held = ""
        self.at = 0
        self.decoder = json.JSONDecoder()

    def _read_more(self) -> bool:
        more = self.text.read(max(_BLOCK, len(self.held) - self.at))
        self.held = self.held[self.at :] + more
        self.at = 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is no space. At the end there is none."""
        while True:
            self.at = _SPACE.match(self.held, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.held) or not self._read_more():
                return self.held[self.at : self.at + 1]

    def take(self, mark: str) -> bool:
        is_next = self.peek() == mark
        self.at += is_next
        return is_next

    def value(self) -> tuple[Any, int]:
        self.peek()
        while True:
            start = self.at
            try:
                value, self.at = self.decoder.raw_decode(self.held, start)
                return value, self.at - start
            except json.JSONDecodeError as error:  # It may only have been cut by the block's end.
                if len(self.held) - start > self.limit:
                    raise ValueError(f"{error.msg}, or above {self.limit:,} characters") from None
                if not self._read_more():
                    raise ValueError(error.msg) from None


def json_array(path: Path, text: TextIO, limit: int) -> Records:
    stream = _JSONStream(text, limit)
    number = 1
    try:
        while stream.take("["):  # Joined files have several.
            while not stream.take("]"):
                value, length = stream.value()
                yield number, _as_object(value), length
                number += 1
                if not stream.take(",") and stream.peek() != "]":
                    raise ValueError("a comma or the closing bracket is missing")
        if stream.peek():
            raise ValueError("text follows the array")
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}, row {number}: not a whole JSON array ({error}).") from error


def _as_object(value: Any) -> Any:
    return value if isinstance(value, dict) else InvalidRecord("not a JSON object.")


def csv_rows(path: Path, text: TextIO, columns: Collection[str], limit: int) -> Records:
    """The header is the first line that names one of `columns`, in any letter case."""
    csv.field_size_limit(limit)
    names_line, delimiter, is_spaced, names = _header(path, text, columns)
    reader = csv.reader(text, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    line = names_line + 1
    try:
        for cells in reader:
            if len(cells) == len(names) or not any(cells[len(names) :]):
                record: Any = dict(zip(names, cells, strict=False))
            else:
                record = InvalidRecord(f"it has {len(cells)} cells, and the header {len(names)}.")
            if any(map(str.strip, cells)):
                yield line, record, sum(map(len, cells))
            line = names_line + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {line}: not CSV ({error}). Check its quotes.") from error


def _header(path: Path, text: TextIO, columns: Collection[str]) -> tuple[int, str, bool, list[str]]:
    """Its line, its delimiter, whether a space follows that, and its names."""
    spelling = {name.casefold(): name for name in columns}
    has_title = False
    for number, line in enumerate(itertools.islice(text, _MOST_TITLE_LINES), 1):
        delimiter = max("\t" + ",;" if path.suffix.lower() == ".tsv" else ",;\t", key=line.count)
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]
        names = [spelling.get(cell.casefold(), cell) for cell in cells]
        if twice := [name for name in columns if names.count(name) > 1]:
            raise UsageError(f"{path}, line {number}: two columns are called {twice[0]!r}.")
        if set(names) & set(columns):
            if has_title:
                print_notices([f"{path}: the header is line {number}. Those above are left out."])
            return number, delimiter, f"{delimiter} " in line, names
        has_title |= any(cells)
    raise UsageError(f"{path} has no header with one of the columns {', '.join(columns)}.")


def parquet_rows(path: Path, file: BinaryIO, columns: list[str] | None) -> Records:
    parquet = require("pyarrow.parquet", "reading Parquet files", extra="formats")
    try:
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        absent = [name for name in columns or () if name not in table.schema_arrow.names]
        if absent:
            raise UsageError(
                f"{path} has no column {absent[0]!r}. Choose among "
                f"{', '.join(table.schema_arrow.names)} with --json-keys."
            )
        batches = table.iter_batches(batch_size=64, columns=columns, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, start=1):
            fields = {name: _without_nulls(value) for name, value in row.items()}
            yield number, fields, sum(len(str(value)) for value in row.values())
    except ValueError as error:
        raise UsageError(f"cannot read {path} as Parquet: {error}") from error


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def lmdb_values(path: Path, kind: str, text_key: str) -> Records:
    """A value that is plain text becomes a record with the one key `text_key`."""
    for number, raw in enumerate(_stored_values(path), 1):
        if number == 1:
            decode = _decoder(_evident_kind(path, raw) if kind == "auto" else kind)
        try:
            value = decode(raw)
            record = {text_key: value} if isinstance(value, str) else _as_object(value)
        except Exception as error:  # Each format fails in ways of its own.
            record = InvalidRecord(f"its value is unlike the others ({error}). See --lmdb-values.")
        yield number, record, len(raw)


def _stored_values(path: Path) -> Iterator[bytes]:
    lmdb = require("lmdb", "reading LMDB stores", extra="formats")

    def digits(key: bytes) -> int:
        return len(key) if key.isdigit() else 0

    try:
        store = lmdb.open(str(path), subdir=False, readonly=True, lock=False)
        with store, store.begin() as reading:
            # A pass for each length of number, since keys are sorted as text: 1, 10, 2.
            for length in sorted(set(map(digits, reading.cursor().iternext(values=False)))):
                for key in reading.cursor().iternext(values=False):
                    if digits(key) == length and not _LMDB_METADATA.fullmatch(key):
                        yield reading.get(key)
    except lmdb.Error as error:
        raise UsageError(f"cannot read {path} as LMDB: {error}") from error


def _evident_kind(path: Path, first: bytes) -> str:
    if re.match(rb"\x80[\x02-\x05]|\(d[p\d]*\n", first):
        raise UsageError(
            f"{path} holds pickles, which can run code. If you trust it, preprocess it with "
            "--lmdb-values pickle."
        )
    if re.match(rb'\s*\{\s*"', first):
        return "json"
    try:
        first.decode()
    except UnicodeDecodeError:
        return "msgpack"
    return "text"


def _decoder(kind: str) -> Callable[[bytes], Any]:
    if kind == "msgpack":
        return require("msgpack", "reading msgpack values", extra="formats").unpackb
    decoders: dict[str, Any] = {"text": bytes.decode, "json": json.loads, "pickle": pickle.loads}
    return decoders[kind]
