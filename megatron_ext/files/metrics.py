"""`metrics.jsonl`: one JSON object on each line, only ever appended."""

import json
import math
from pathlib import Path
from typing import Any

from megatron_ext.errors import UsageError
from megatron_ext.files.text import numbered_lines, read_text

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
        is_torn = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * is_torn + json.dumps(plain(record)).encode() + b"\n")


def read_metrics(run: str | Path) -> list[Record]:
    """Without torn lines, and without the steps that a restart has made again."""
    path = Path(run, NAME) if Path(run).is_dir() else Path(run)
    records: list[Record] = []
    for _, line in numbered_lines(read_text(path)):
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if not isinstance(record, dict) or not isinstance(record.get("step"), int):
            continue
        if record.get("event") != "start":
            records.append(record)
        elif record.get("version") != VERSION:
            raise UsageError(f"{path} was written by a newer megatron_ext. Upgrade to read it.")
        else:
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
