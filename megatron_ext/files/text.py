"""The one way to read a user's text: UTF-8, UTF-16 or UTF-32, with any line endings."""

import codecs
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_ext.errors import UsageError

# No valid text has a lone surrogate. Python's own handlers each cover only some bad bytes.
_BAD_BYTES = "\udfff"
codecs.register_error("mark-bad-bytes", lambda error: (_BAD_BYTES, error.end))


class InvalidRecord(ValueError):
    """What is wrong with one line or row. The caller knows where it is."""


def open_text(stream: io.BufferedReader) -> io.TextIOWrapper:
    """Bytes that do not decode become a surrogate, so that their line can be named or skipped."""
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), "mark-bad-bytes")


def read_text(path: str | Path, most_bytes: int | None = None) -> str:
    """A whole file, or a pipe. Every line ending becomes a newline."""
    try:
        with open(path, "rb") as file:
            content = file.read(-1 if most_bytes is None else most_bytes + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from error
    if most_bytes is not None and len(content) > most_bytes:
        raise UsageError(f"{path} is larger than the limit of {most_bytes / 2**20:g} MiB.")
    text = open_text(io.BufferedReader(io.BytesIO(content))).read()
    if _BAD_BYTES in text:
        line = text.count("\n", 0, text.index(_BAD_BYTES)) + 1
        raise UsageError(f"{path}, line {line}: not valid Unicode. Save it as UTF-8.")
    return text


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank. In joined files, any can start with a byte-order mark."""
    lines = (line.removeprefix("\ufeff") for line in text.split("\n"))
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def parse_json_line(line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        detail = f"{error.msg}, column {error.colno}"
    except (ValueError, RecursionError):
        detail = "too deeply nested, or a number too long"
    raise InvalidRecord(f"not JSON ({detail}). JSONL has one object on each line.")


def json_lines(path: object, text: str, skip_invalid: bool = False) -> Iterator[tuple[str, Any]]:
    """Each record of a JSONL file, after the words that say where it is."""
    for number, line in numbered_lines(text):
        place = f"{path}, line {number}"
        try:
            yield place, parse_json_line(line)
        except InvalidRecord as error:
            if not skip_invalid:
                raise UsageError(f"{place}: {error}") from error
