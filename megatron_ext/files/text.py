"""The one way to read a user's text: UTF-8, UTF-16 or UTF-32, with any line endings."""

import codecs
import io
import json
from pathlib import Path
from typing import Any

from megatron_ext.errors import UsageError

# No valid text has a lone surrogate. Python's own handlers each cover only some bad bytes.
_BAD_BYTES = "\udfff"
codecs.register_error("mark-bad-bytes", lambda error: (_BAD_BYTES, error.end))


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
    require_unicode(path, text)
    return text


def require_unicode(path: object, text: str, first_line: int = 1) -> None:
    if _BAD_BYTES in text:
        line = first_line + text.count("\n", 0, text.index(_BAD_BYTES))
        raise UsageError(f"{path}, line {line}: not valid Unicode. Save it as UTF-8.")


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN or Infinity, though Python writes them. Each becomes null."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent)
