"""Runs' metrics as curves in one plot: a colour for each run, and dashes for its validation."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.errors import UsageError
from megatron_ext.files import metrics as metrics_file
from megatron_ext.files.metrics_reader import read_metrics
from megatron_ext.ui.markup import Html, joined, tag
from megatron_ext.ui.runs import Run
from megatron_ext.ui.texts import Translator

Point = tuple[int, float]
Series = tuple[list[Point], float]
"""The points that can be drawn, and the latest value, which may be NaN."""

_SPLITS = ("train", "validation")
_NOT_METRICS = {"event", "step", "time"}
_MOST_POINTS = 600
_MOST_DOTS = 60
_COLORS = 8  # page.css has as many.
_WIDTH, _HEIGHT = 820, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, _WIDTH - 24, 10, _HEIGHT - 42


@dataclass(frozen=True)
class Curve:
    run: str
    split: str
    color: int
    points: list[Point]
    latest: float


def metrics_of(run: Run) -> dict[str, dict[str, Series]]:
    """By metric, and then by split."""
    path = run.folder / metrics_file.NAME
    try:
        return _read(path, path.stat().st_mtime_ns, path.stat().st_size)
    except (OSError, UsageError):  # The run has not written any yet.
        return {}


@functools.lru_cache(32)
def _read(path: Path, *_version: int) -> dict[str, dict[str, Series]]:
    records = read_metrics(path)
    names = dict.fromkeys(name for each in records for name in each if name not in _NOT_METRICS)
    metrics: dict[str, dict[str, Series]] = {}
    for name, split in itertools.product(names, _SPLITS):
        values = {each["step"]: each[name] for each in records if _has(each, split, name)}
        points = [(step, math.nan if value is None else value) for step, value in values.items()]
        if finite := [point for point in points if math.isfinite(point[1])]:
            metrics.setdefault(name, {})[split] = (thinned(finite), points[-1][1])
    return metrics


def _has(record: metrics_file.Record, split: str, name: str) -> bool:
    """The file has null for a number that is not finite."""
    return record.get("event") == split and isinstance(record.get(name, ""), int | float | None)


def thinned(points: list[Point]) -> list[Point]:
    """The ends, and each stretch's lowest and highest point, so that no spike is lost."""
    if len(points) <= _MOST_POINTS:
        return points
    kept = {points[0], points[-1]}
    for stretch in itertools.batched(points, math.ceil(2 * len(points) / _MOST_POINTS)):
        kept.add(min(stretch, key=lambda point: point[1]))
        kept.add(max(stretch, key=lambda point: point[1]))
    return sorted(kept)


def curves_of(runs: Sequence[Run], metric: str) -> list[Curve]:
    return [
        Curve(run.folder.name, split, number % _COLORS, *series)
        for number, run in enumerate(runs)
        for split, series in metrics_of(run).get(metric, {}).items()
    ]


@dataclass(frozen=True)
class _Axis:
    ticks: list[float]
    first_pixel: float
    last_pixel: float

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.first_pixel + share * (self.last_pixel - self.first_pixel), 1)


def ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """At least two round values, evenly spaced, that enclose `low` and `high`."""
    # Values that differ by rounding alone are a flat line.
    span = max(high - low, 1e-3 * max(abs(low), abs(high))) or 1
    wanted = max(span / 6, least_gap)
    power = 10 ** math.floor(math.log10(wanted))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= wanted)
    first = math.floor(low / gap)
    last = max(math.ceil(high / gap), first + 1)
    return [number * gap for number in range(first, last + 1)]


def plot(curves: list[Curve], metric: str, say: Translator) -> Html:
    """`metric` is the name on the vertical axis."""
    if not curves:
        return tag("p.empty", say("runs.no_points"))
    steps, values = zip(*(point for curve in curves for point in curve.points), strict=True)
    x = _Axis(ticks(0, max(steps), least_gap=1), _LEFT, _RIGHT)
    y = _Axis(ticks(min(values), max(values)), _BOTTOM, _TOP)
    middle = f"translate(14 {(_TOP + _BOTTOM) / 2}) rotate(-90)"
    picture = tag(
        "svg",
        *_grid(x, y),
        tag("text.axis", say("runs.step"), x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 6),
        tag("text.axis", metric, transform=middle),
        *(_line(curve, x, y) for curve in curves),
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        aria_label=metric,
    )
    return joined([picture, tag("ul.legend", *(_legend_entry(curve, say) for curve in curves))])


def _grid(x: _Axis, y: _Axis) -> Iterator[Html]:
    for value in y.ticks:
        yield tag("line.grid", x1=_LEFT, x2=_RIGHT, y1=y(value), y2=y(value))
        yield tag("text.tick.vertical", f"{value:.6g}", x=_LEFT - 6, y=y(value) + 4)
    for step in x.ticks:
        yield tag("text.tick", f"{step:,.0f}", x=x(step), y=_BOTTOM + 16)


def _line(curve: Curve, x: _Axis, y: _Axis) -> Html:
    corners = " ".join(f"{x(step)},{y(value)}" for step, value in curve.points)
    dotted = curve.points if len(curve.points) <= _MOST_DOTS else curve.points[-1:]
    dots = (
        tag("circle", tag("title", f"{step:,}: {value:.5g}"), cx=x(step), cy=y(value), r=2.5)
        for step, value in dotted
    )
    kind = f"g.curve.{curve.split}.color-{curve.color}"
    return tag(kind, tag("polyline", points=corners), *dots, data_run=curve.run)


def _legend_entry(curve: Curve, say: Translator) -> Html:
    sample = tag(f"span.sample.{curve.split}.color-{curve.color}")
    latest = tag("b", f"{curve.latest:.4g}")
    return tag("li", sample, f"{curve.run} · {say(f'runs.{curve.split}')} ", latest)
