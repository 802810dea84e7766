"""`metrics.jsonl`: one JSON object on each line. It is only appended to, so a kill loses little."""

import json
import math
from pathlib import Path
from typing import Any

from megatron_ext.files.text import json_lines, read_text
from megatron_ext.files.versions import require_known_version

NAME = "metrics.jsonl"
VERSION = 1

Record = dict[str, Any]


def append(path: Path, record: Record) -> None:
    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: plain(each) for name, each in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        if file.read(1) not in (b"", b"\n"):
            file.write(b"\n")  # A killed job left half a line.
        file.write(json.dumps(plain(record)).encode() + b"\n")


def read_metrics(run: str | Path) -> list[Record]:
    """A run's records, without torn lines and the steps that a restart has made again."""
    path = Path(run, NAME) if Path(run).is_dir() else Path(run)
    records: list[Record] = []
    for _, record in json_lines(path, read_text(path), skip_invalid=True):
        if not isinstance(record, dict) or not isinstance(record.get("step"), int):
            continue
        if record.get("event") != "start":
            records.append(record)
        elif isinstance(record.get("version"), int):
            require_known_version(record["version"], VERSION, path)
            records = [each for each in records if each["step"] <= record["step"]]
    return records


def series(records: list[Record], event: str, name: str) -> tuple[list[int], list[float]]:
    """The steps that have this number, and its values."""
    points = {
        record["step"]: record[name]
        for record in records
        if record.get("event") == event and isinstance(record.get(name), int | float)
    }
    return list(points), list(points.values())
