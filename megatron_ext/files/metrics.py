"""`metrics.jsonl`: one JSON object on each line. It is only appended to, so a kill loses little."""

from pathlib import Path
from typing import Any

from megatron_ext.files.text import strict_json

NAME = "metrics.jsonl"
VERSION = 1

Record = dict[str, Any]


def append(path: Path, record: Record) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        if file.read(1) not in (b"", b"\n"):
            file.write(b"\n")  # A killed job left half a line.
        file.write(strict_json(record).encode() + b"\n")
