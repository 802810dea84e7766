"""The record is JSON to any reader, and restarts replace the steps that they make again."""

import json
import math

from hypothesis import given
from hypothesis import strategies as st

from megatron_ext.files import metrics
from megatron_ext.files.metrics_reader import read_metrics


def test_nothing_but_json_is_written(tmp_path):
    metrics.append(tmp_path / "m", {"a": math.nan, "b": [1.5, {"c": -math.inf}], "d": "NaN"})
    found = json.loads((tmp_path / "m").read_text())
    assert found == {"a": None, "b": [1.5, {"c": None}], "d": "NaN"}


@given(st.lists(st.tuples(st.sampled_from(["start", "train", "validation"]), st.integers(0, 6))))
def test_a_restart_outdates_every_earlier_line_of_a_higher_step(tmp_path_factory, events):
    records = [
        {"event": event, "step": step, "version": 1, "loss": line}
        for line, (event, step) in enumerate(events)
    ]
    path = tmp_path_factory.getbasetemp() / "restarts.jsonl"
    path.write_text("".join(json.dumps(each | {"time": 0}) + "\n" for each in records))
    expected = [
        records[line]
        for line, (event, step) in enumerate(events)
        if event != "start" and all(e != "start" or s >= step for e, s in events[line:])
    ]
    assert read_metrics(path, only=["loss"]) == expected


def test_restarts_do_not_multiply_the_work(tmp_path, monkeypatch):
    looks = []

    class Counted(dict):
        def __getitem__(self, key):
            looks.append(key)
            return super().__getitem__(key)

    lines = [{"event": e, "step": n, "version": 1} for n in range(200) for e in ("train", "start")]
    (tmp_path / "m").write_text("\n".join(map(json.dumps, lines)))
    monkeypatch.setattr(json, "loads", json.JSONDecoder(object_hook=Counted).decode)
    assert len(read_metrics(tmp_path / "m")) == 200
    assert 200 <= len(looks) < 5 * len(lines)
