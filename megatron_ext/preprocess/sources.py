"""Input files as a stream of raw records, in bounded memory, whatever their compression.

One process reads for all the workers, so it only cuts files into records. The workers parse them.
"""

import glob
import io
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_ext.errors import UsageError, print_notices
from megatron_ext.files.compression import READ_ERRORS, decompressed, format_suffix
from megatron_ext.files.records import JSON_OPENING
from megatron_ext.files.text import open_text
from megatron_ext.preprocess import tables
from megatron_ext.preprocess.options import InputOptions
from megatron_ext.preprocess.tables import Records

BATCH_CHARACTERS = 2**19

_FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".txt": "text",
    ".text": "text",
    ".parquet": "parquet",
    ".csv": "csv",
    ".tsv": "csv",
    ".mdb": "lmdb",
    ".lmdb": "lmdb",
}
_TABLES = {".csv", ".tsv", ".arrow"}
_ARRAY_OPENING = re.compile(r"[\ufeff\s]*\[\s*[{\]]")


@dataclass(frozen=True)
class RawBatch:
    """Consecutive records of one file, not yet parsed."""

    path: Path
    format: str
    records: list[tuple[int, Any]]
    """Each record has its line or row number. A record over the size limit is `None`."""
    bytes_read: int
    """How far the batch reaches into the file, as it is stored."""

    @property
    def counts_lines(self) -> bool:
        return self.format in ("jsonl", "text", "csv")


def names_raw_data(pattern: str) -> bool:
    """Whether it names files that are still to be tokenized, and not a corpus's prefix."""
    if Path(f"{pattern}.idx").exists():
        return False
    paths = [Path(pattern)] if Path(pattern).exists() else glob.iglob(pattern, recursive=True)
    files = (_walk(path, ()) if path.is_dir() else [path] for path in map(Path, paths))
    return any(_is_data(file) for group in files for file in group)


def find_inputs(patterns: Sequence[str], flag: str = "--input") -> list[Path]:
    """The files that the flag's values name, in a fixed order."""
    files: list[Path] = []
    problems = []
    for pattern in patterns:
        found = _matching(pattern)
        if not found and Path(pattern).exists():
            problems.append(f"{flag} {pattern}: this folder has no {', '.join(_FORMATS)} files.")
        elif not found:
            problems.append(f"{flag} {pattern}: no such file.")
        for file in found:
            if not file.is_file():
                problems.append(f"{flag} {file} is not a regular file.")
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
    files = sorted(path for path in _walk(folder, ()) if not _is_companion(path))
    kept = [path for path in files if _format_by_name(path) is not None]
    # Beside other data, a table is more likely a manifest or an index.
    kept = [path for path in kept if _format_by_name(path) not in ("csv", "lmdb")] or kept
    if others := sorted(set(files) - set(kept)):
        print_notices(
            [f"{folder}: left out {len(others):,} files for their suffixes, such as {others[0]}."]
        )
    return kept


def _is_companion(path: Path) -> bool:
    return path.name.endswith((".meta.json", "lock.mdb", "-lock"))


def _is_data(path: Path) -> bool:
    return _format_by_name(path) is not None and not _is_companion(path)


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


def read_batches(
    path: Path, options: InputOptions, any_of: Collection[str] = ()
) -> Iterator[RawBatch]:
    """With `any_of`, records are read whole: they have some of these keys, and not --json-keys."""
    try:
        with path.open("rb") as file:
            form, records = _records(path, file, options, any_of)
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


def _records(
    path: Path, file: io.BufferedReader, options: InputOptions, any_of: Collection[str]
) -> tuple[str, Records]:
    form = _format_by_name(path) if options.input_format == "auto" else options.input_format
    if form == "parquet" or (form is None and file.peek(4).startswith(b"PAR1")):
        return "parquet", tables.parquet_rows(path, file, None if any_of else options.json_keys)
    if form == "lmdb":
        return form, tables.lmdb_values(path, options.lmdb_values, options.json_keys[0])
    stream = decompressed(path, file)
    # Bad bytes reach the record that holds them, which can then be named or skipped.
    text = open_text(stream)
    head = stream.peek(4096)[:4096].decode(text.encoding, "ignore")
    if any_of and (form != "csv" or JSON_OPENING.match(head)):
        form = "jsonl"  # Plain text has no keys, so nothing else can be meant.
    elif options.input_format == "auto" or form is None:
        form = _format_by_content(path, form, head)
    if form == "csv":
        return form, tables.csv_rows(path, text, any_of or options.json_keys, options.record_limit)
    if form == "jsonl" and _ARRAY_OPENING.match(head):
        return "json", tables.json_array(path, text, options.record_limit)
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
