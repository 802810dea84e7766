"""Text files that are small enough to read whole."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_ext.errors import UsageError


def read_text(path: str | Path) -> str:
    """UTF-8, or UTF-16 with its byte-order mark. Every line ending becomes a newline."""
    try:
        with open(path, "rb") as file:
            content = file.read()
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_wide else "utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not UTF-8. Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Those that are not blank."""
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def json_lines(path: str | Path, text: str) -> Iterator[tuple[str, Any]]:
    """Each record of a JSONL file, after the words that say where it is."""
    for number, line in numbered_lines(text):
        place = f"{path}, line {number}"
        try:
            yield place, json.loads(line)
        except ValueError as error:
            raise UsageError(f"{place}: not one JSON value on one line ({error}).") from error
