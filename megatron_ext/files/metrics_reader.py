"""Reads `metrics.jsonl`, whatever kills and restarts have left in it."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron_ext.errors import UsageError
from megatron_ext.files.metrics import NAME, VERSION, Record
from megatron_ext.files.text import open_text
from megatron_ext.files.versions import require_known_version


def read_metrics(run: str | Path, only: Sequence[str] = ()) -> list[Record]:
    """A run's records, without torn lines and the steps that a restart has made again.

    `only` names the numbers to keep. All of a long run's take much memory.
    """
    path = _path(run)
    names = ("event", "step", "version", *only)
    found = [{n: each[n] for n in names if n in each} if only else each for each in _records(path)]
    records = []
    last_valid_step = math.inf
    for record in reversed(found):  # From the end, so one pass knows of every later restart.
        if record.get("event") != "start" and record["step"] <= last_valid_step:
            records.append(record)
        elif record.get("event") == "start" and isinstance(record.get("version"), int):
            require_known_version(record["version"], VERSION, path)
            last_valid_step = min(last_valid_step, record["step"])
    return records[::-1]


def first_names(run: str | Path) -> list[str]:
    """Of the numbers in a run's first records."""
    records = itertools.islice(_records(_path(run)), 1000)
    return [*{name: 0 for each in records for name in each if isinstance(each[name], int | float)}]


def _path(run: str | Path) -> Path:
    return Path(run, NAME) if Path(run).is_dir() else Path(run)


def _records(path: Path) -> Iterator[Record]:
    try:
        with open(path, "rb") as file, open_text(file) as lines:
            for line in lines:
                try:
                    record = json.loads(line.removeprefix("\ufeff"))
                except (ValueError, RecursionError):
                    continue
                if isinstance(record, dict) and isinstance(record.get("step"), int):
                    yield record
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from error


def series(records: list[Record], event: str, name: str) -> tuple[list[int], list[float]]:
    """The steps that have this number, and its values."""
    points = {
        record["step"]: record[name]
        for record in records
        if record.get("event") == event and isinstance(record.get(name), int | float)
    }
    return list(points), list(points.values())
