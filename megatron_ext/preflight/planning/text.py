"""A plan as text, for the terminal and the web page. `plan --json` has the same figures."""

import itertools
from collections.abc import Iterator
from typing import Any

from megatron_ext.preflight.planning.plan import GB, USABLE_SHARE

_UNITS = {"TB": 2**40, "GB": GB, "MB": 2**20, "KB": 2**10}
_PARAMETER_KINDS = {
    "active_parameters": "active for each token",
    "trained_parameters": "trained",
    "padding_parameters": "in the vocabulary's padding",
    "mtp_parameters": "in MTP",
}
_COLUMNS = ("weights", "gradients", "optimizer", "activations", "total")
_CHECKED = (
    "Checked against measurement: the parameters, the checkpoint, and the memory of the torch "
    "kernels on a CPU.\nNot checked: any memory on a GPU, FP8, step times and GPU-hours."
)


def plan_lines(plan: dict[str, Any]) -> Iterator[str]:
    peaks = [each["peak"] for each in [*plan["memory"].values(), *plan.get("layouts", [])]]
    unit = "GB" if max(peaks, default=0) > GB else "MB"
    yield f"parameters  {_parameter_counts(plan)}"
    yield f"FLOPs       {plan['flops_per_step']:.3e} a step, {plan['flops_per_token']:.3e} a token"
    sizes = {part: in_units(size) for part, size in plan["checkpoint_bytes"].items()}
    yield f"checkpoint  {sizes['total']}, of which {sizes['weights']} are weights"
    if plan["time"]:
        yield from _time_lines(plan)
    if plan["layout_errors"]:
        yield "\nThe command's own layout is invalid:"
        yield from (f"  {error}" for error in plan["layout_errors"])

    limit = f"{plan['usable_bytes'] / GB:.1f} GB, which is {USABLE_SHARE:.0%} of a GPU"
    for kernels, memory in plan["memory"].items():
        verdict = "fits" if memory["fits"] else "DOES NOT FIT"
        precision = ", in FP8" if plan["fp8"] and kernels == "transformer_engine" else ""
        yield f"\n{kernels} kernels{precision}: {verdict} in {limit}"
        yield from _memory_table(memory["stages"], unit)
    if plan["upstream_bytes"]:
        size = plan["upstream_bytes"] / _UNITS[unit]
        yield f"\nMegatron's own formula gives {size:.2f} {unit}."

    if "layouts" in plan:
        yield f"\nThe fastest that fit with {plan['kernels']} kernels, by the cost model:"
        yield from _layout_lines(plan["layouts"], unit)
    yield f"\n{_CHECKED}"


def in_units(size: int) -> str:
    unit = next((name for name, bytes_ in _UNITS.items() if size >= bytes_), "KB")
    return f"{size / _UNITS[unit]:.1f} {unit}"


def rough(number: float) -> str:
    """Two digits, which is more than the cost model is good for."""
    rounded = float(f"{number:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:g}"


def _time_lines(plan: dict[str, Any]) -> Iterator[str]:
    time, gpus = plan["time"], plan["world_size"]
    hours = time["gpu_hours"]
    if hours is None:
        yield f"GPU-hours   about {rough(time['gpu_hours_per_billion_tokens'])} a billion tokens,"
    else:
        yield (
            f"GPU-hours   about {rough(hours)} for {plan['total_tokens']:,} tokens "
            f"({rough(hours / gpus)} hours at a world size of {gpus:,}),"
        )
    yield (
        f"            if a step takes {rough(time['seconds_per_step'])} s, which is "
        f"{time['share_of_peak']:.0%} of --peak-tflops {time['peak_tflops']:g}"
    )


def _parameter_counts(plan: dict[str, Any]) -> str:
    """The total, and each count that is neither none nor all of it."""
    total = plan["parameters"]
    parts = [f"{total:,}"]
    for key, words in _PARAMETER_KINDS.items():
        if plan[key] not in (0, total):
            parts.append(f"{plan[key]:,} {words}")
    return "; ".join(parts)


def alike_stages(stages: list[dict[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each run of pipeline stages that are alike, with a name such as 1-6."""
    for stage, alike in itertools.groupby(range(len(stages)), key=stages.__getitem__):
        ranks = list(alike)
        name = f"{ranks[0]}-{ranks[-1]}" if len(ranks) > 1 else str(ranks[0])
        yield name, stage


def _memory_table(stages: list[dict[str, Any]], unit: str) -> Iterator[str]:
    yield _row(f"{unit}, stage", "layers", *_COLUMNS)
    for name, stage in alike_stages(stages):
        sizes = [f"{stage[column] / _UNITS[unit]:.2f}" for column in _COLUMNS]
        yield _row(name, stage["layers"], *sizes)


def _row(*cells: object) -> str:
    return "".join(f"{cell:>13}" for cell in cells)


def _layout_lines(layouts: list[dict[str, Any]], unit: str) -> Iterator[str]:
    if not layouts:
        yield "  none. Try --use-distributed-optimizer, or more GPUs."
    for layout in layouts:
        figures = f"{layout['seconds_per_step']:.3g} s, {layout['peak'] / _UNITS[unit]:.1f} {unit}"
        if layout["gpu_hours"] is not None:
            figures += f", {rough(layout['gpu_hours'])} GPU-hours"
        without = f", and without {' '.join(layout['remove'])}" if layout["remove"] else ""
        yield f"  {figures}: {layout['flags']}{without}"
