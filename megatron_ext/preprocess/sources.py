"""Input files as a stream of raw records, in bounded memory, whatever their compression.

One process reads for all the workers, so it only cuts files into records. The workers parse them.
"""

import glob
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from megatron_ext.errors import UsageError, print_notices, require
from megatron_ext.files.compression import READ_ERRORS, decompressed, format_suffix
from megatron_ext.files.records import JSON_OPENING
from megatron_ext.files.text import open_text
from megatron_ext.preprocess.options import InputOptions

BATCH_CHARACTERS = 2**19

_FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".txt": "text",
    ".text": "text",
    ".parquet": "parquet",
}
_TABLES = {".csv", ".tsv", ".arrow"}

Records = Iterator[tuple[int, Any, int]]
"""Each record, between its line or row number and its length in characters."""


@dataclass(frozen=True)
class RawBatch:
    """Consecutive records of one file, not yet parsed."""

    path: Path
    format: str
    records: list[tuple[int, Any]]
    """Each record has its line or row number. A record over the size limit is `None`."""
    bytes_read: int
    """How far the batch reaches into the file, as it is stored."""


def find_inputs(patterns: Sequence[str]) -> list[Path]:
    """The files that `--input` names, in a fixed order."""
    files: list[Path] = []
    problems = []
    for pattern in patterns:
        found = _matching(pattern)
        if not found and Path(pattern).exists():
            problems.append(f"--input {pattern}: this folder has no {', '.join(_FORMATS)} files.")
        elif not found:
            problems.append(f"--input {pattern}: no such file.")
        for file in found:
            if not file.is_file():
                problems.append(f"--input {file} is not a regular file.")
        files += found
    if problems:
        raise UsageError(*problems)
    # A file that two patterns match is read once.
    return list({file.resolve(): file for file in files}.values())


def _matching(pattern: str) -> list[Path]:
    names = [pattern]
    if not Path(pattern).exists():  # A real name wins, even if it has brackets.
        names = sorted(glob.glob(pattern, recursive=True))
    files = []
    for path in map(Path, names):
        if path.is_dir():
            files += _in_folder(path)
        else:
            files.append(path)
    return files


def _in_folder(folder: Path) -> list[Path]:
    files = sorted(path for path in _walk(folder, ()) if not path.name.endswith(".meta.json"))
    others = [path for path in files if _format_by_name(path) is None]
    if others:
        print_notices(
            [f"{folder}: left out {len(others):,} files for their suffixes, such as {others[0]}."]
        )
    return [path for path in files if _format_by_name(path) is not None]


def _walk(folder: Path, parents: tuple[Path, ...]) -> Iterator[Path]:
    """The files below a folder. Links are followed, but not in circles. Broken ones are kept."""
    if folder.resolve() in parents:
        return
    try:
        paths = [path for path in folder.iterdir() if not path.name.startswith(".")]
    except OSError as error:
        raise UsageError(f"cannot read {folder}: {error.strerror}.") from error
    for path in paths:
        if not path.is_dir():
            yield path
        elif path.suffix != ".partial":
            yield from _walk(path, (*parents, folder.resolve()))


def _format_by_name(path: Path) -> str | None:
    return _FORMATS.get(format_suffix(path))


def read_batches(path: Path, options: InputOptions) -> Iterator[RawBatch]:
    try:
        with path.open("rb") as file:
            form, records = _records(path, file, options)
            batch = []
            size = 0
            for number, record, length in records:
                batch.append((number, record if length <= options.record_limit else None))
                size += length
                if size >= BATCH_CHARACTERS:
                    yield RawBatch(path, form, batch, file.tell())
                    batch = []
                    size = 0
            yield RawBatch(path, form, batch, path.stat().st_size)
    except READ_ERRORS as error:
        raise UsageError(f"cannot read {path}: {error}") from error


def _records(path: Path, file: io.BufferedReader, options: InputOptions) -> tuple[str, Records]:
    form = _format_by_name(path) if options.input_format == "auto" else options.input_format
    if form == "parquet" or (form is None and file.peek(4).startswith(b"PAR1")):
        return "parquet", _parquet_rows(path, file, options.json_keys)
    stream = decompressed(path, file)
    # Bad bytes reach the record that holds them, which can then be named or skipped.
    text = open_text(stream)
    if options.input_format == "auto" or form is None:
        head = stream.peek(4096)[:4096].decode(text.encoding, "ignore")
        form = _format_by_content(path, form, head)
    lines = _lines(text, options.record_limit)
    if form == "text" and options.text_unit != "line":
        return form, _joined(lines, options)
    return form, ((number, line, len(line)) for number, line in lines if line.strip())


def _format_by_content(path: Path, by_name: str | None, head: str) -> str:
    """Anything can be tokenized as plain text, so a wrong guess would never show."""
    is_json = bool(JSON_OPENING.match(head))
    if by_name == "text" and is_json:
        raise UsageError(
            f"{path} is named as plain text, and begins like JSON. Say which it is with "
            "--input-format jsonl or --input-format text."
        )
    if by_name is None and _TABLES & {suffix.lower() for suffix in path.suffixes}:
        raise UsageError(
            f"{path} is a table. Convert it to JSONL or Parquet, or pass --input-format text to "
            "take each line as it is."
        )
    if by_name is None and path.suffix in (".bin", ".idx"):
        raise UsageError(f"{path} is named as tokenized data, not plain text or JSONL.")
    if by_name:
        return by_name
    # As in part.jsonl.001, whose first line may have been cut.
    if is_json or {".jsonl", ".ndjson"} & set(path.suffixes):
        return "jsonl"
    print_notices([f"{path} is read as plain text. --input-format says otherwise."])
    return "text"


def _lines(text: io.TextIOWrapper, limit: int) -> Iterator[tuple[int, str]]:
    """Numbered lines. What a line has beyond `limit` is read in pieces and dropped."""
    number = 0
    while line := text.readline(limit + 2):
        number += 1
        rest = line
        while len(line) > limit and rest and not rest.endswith("\n"):
            rest = text.readline(BATCH_CHARACTERS)
        if len(line) > limit + 1:
            line = "?" * len(line)  # Only its length matters now, and it must not pass for blank.
        # Any line can start with a mark, if files were concatenated.
        yield number, line.removesuffix("\n").removeprefix("\ufeff")


def _joined(lines: Iterator[tuple[int, str]], options: InputOptions) -> Records:
    """Lines joined into paragraphs, or into one document."""
    kept: list[str] = []
    first = size = 0
    for number, line in lines:
        if line.strip() or (kept and options.text_unit == "file"):
            if not kept:
                first = number
            size += len(line) + 1
            if size <= options.record_limit + 1 or not kept:
                kept.append(line)
        elif kept:
            yield first, "\n".join(kept), size - 1
            kept = []
            size = 0
    if kept:
        yield first, "\n".join(kept).rstrip("\n"), size - 1


def _parquet_rows(path: Path, file: BinaryIO, columns: list[str]) -> Records:
    parquet = require("pyarrow.parquet", "reading Parquet files", extra="formats")
    try:
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        absent = [name for name in columns if name not in table.schema_arrow.names]
        if absent:
            raise UsageError(
                f"{path} has no column {absent[0]!r}. Choose among "
                f"{', '.join(table.schema_arrow.names)} with --json-keys."
            )
        batches = table.iter_batches(batch_size=64, columns=columns, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, start=1):
            yield number, row, sum(len(str(value)) for value in row.values())
    except ValueError as error:
        raise UsageError(f"cannot read {path} as Parquet: {error}") from error
