"""The lines of a text, and the records of a JSONL file, each with its place."""

import json
import re
from collections.abc import Iterator
from typing import Any

from megatron_ext.errors import UsageError

JSONL_SUFFIXES = (".jsonl", ".json", ".ndjson")
JSON_OPENING = re.compile(r'[\ufeff\s]*(\[\s*)?\{\s*"')
MARKDOWN_FENCE = re.compile(r"\s*```\w*\s*")


class InvalidRecord(ValueError):
    """What is wrong with one line or row. The caller knows where it is."""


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
