"""Time training steps side by side, on the GPU if there is one. docs/performance.md has results."""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Generator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from shapes import ALL_SHAPES, SHAPES, Side
from sides import DEVICE, gemm_rates, run_side
from turns import Stopwatch, take_turns, turns_of

from megatron_ext.launch import host

Results = dict[Side, list[dict[str, Any]]]
"""Each side's measurement in each round. That of a failed run is empty."""


def sides_of(shape_name: str) -> list[Side]:
    shape = ALL_SHAPES[shape_name]
    vendors = shape.vendors if DEVICE == "cuda" else ()
    return [side for side in (*shape.sides, *vendors) if find_spec(side.library or "torch")]


def device_name() -> str:
    if DEVICE == "cuda":
        return torch.cuda.get_device_name()
    has_bf16 = "with" if host.multiplies_natively(torch.bfloat16) else "without"
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{host.processor_name()}, {vectors}, {has_bf16} bf16 instructions"


def measure(
    shape_name: str, precision: str, index: int, runs: list[Any], options: argparse.Namespace
) -> Generator[None]:
    """Yields between the side's turns, and at last adds its measurement to `runs`."""
    launcher = [sys.executable]
    processes = ALL_SHAPES[shape_name].processes
    if processes > 1:
        launcher += ["-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={options.port}"]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        result = Path(folder, "result.json")
        command = [*launcher, __file__, shape_name, f"--steps={options.steps}"]
        if not options.same_allocator:
            command.append("--no-same-allocator")
        command += [f"--precision={precision}", f"--side={index}", f"--result={result}"]
        if DEVICE == "cpu" and processes == 1:  # A GPU has no room for two sides at once.
            command.append("--take-turns")
        yield from turns_of(command, log)
        if not result.exists():
            log.seek(0)
            print(log.read(), file=sys.stderr)
        runs.append(json.loads(result.read_text()) if result.exists() else {})


def chosen_sides(shape_name: str, precision: str, only: list[str] | None) -> list[Side]:
    ours, *others = sides_of(shape_name)
    if only is not None:
        others = [side for side in others if side.name in only]
    is_emulated = DEVICE == "cpu" and not host.multiplies_natively(torch.bfloat16)
    if precision == "bf16" and is_emulated:  # Another library would take minutes for a step.
        others = [side for side in others if side.flags is not None]
    return [ours, *others]


def compare(shape_name: str, rates: dict[str, float], options: argparse.Namespace) -> bool:
    """Print the shape's table for each precision in `rates`. Returns whether every side ran."""
    installed = sides_of(shape_name)
    for side in set(ALL_SHAPES[shape_name].sides) - set(installed):
        print(f"\n{shape_name}: {side.name} is left out. It needs: pip install {side.library}")
    results: dict[str, Results] = {
        precision: {side: [] for side in chosen_sides(shape_name, precision, options.only)}
        for precision in rates
    }
    for _ in range(options.rounds):
        take_turns(
            measure(shape_name, precision, installed.index(side), runs, options)
            for precision, by_side in results.items()
            for side, runs in by_side.items()
        )
    have_run = [report(shape_name, each, rates[each], results[each]) for each in rates]
    if len(rates) == 2 and all(have_run):
        bf16, fp32 = (step_seconds(results[each][installed[0]]) for each in ("bf16", "fp32"))
        print(f"\n{shape_name}: a bf16 step costs {bf16 / fp32:.2f} times an fp32 step")
    return all(have_run)


def step_seconds(runs: list[dict[str, Any]]) -> float:
    return statistics.median(seconds for run in runs for seconds in run["seconds"])


def report(shape_name: str, precision: str, rate: float, results: Results) -> bool:
    sides = list(results)
    failed = [side for side, runs in results.items() if not all(runs)]
    if failed:
        print(f"\n{shape_name}: failed on {', '.join(side.name for side in failed)}")
    if sides[0] in failed:
        return False
    sides = [side for side in sides if side not in failed]
    by_side = [results[side] for side in sides]
    seconds = [step_seconds(runs) for runs in by_side]
    peaks = [statistics.median(run["peak_bytes"] for run in runs) for runs in by_side]
    # Ranks on a CPU share the cores that the rate was measured on. On GPUs each has its own.
    devices = ALL_SHAPES[shape_name].processes if DEVICE == "cuda" else 1
    flops = by_side[0][0]["flops"] / devices
    first = sides[0].name
    print(f"\n{shape_name}, {precision}\n")
    print(
        f"| side | s per step | {first} is faster by | peak MB | {first}'s share of that "
        "| activations MB | share of GEMM rate | threads | allocator |\n" + "| --- " * 9 + "|"
    )
    for side, step, peak, (run, *_) in zip(sides, seconds, peaks, by_side, strict=True):
        print(
            f"| {side.name} | {step:.3f} | {step / seconds[0]:.2f}x | {peak / 1e6:.0f} "
            f"| {peaks[0] / peak:.2f} | {run['activation_bytes'] / 1e6:.1f} "
            f"| {flops / step / rate:.0%} | {run['threads']} | {run['allocator']} |",
            flush=True,
        )
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "shapes", nargs="*", help=f"any of {', '.join(ALL_SHAPES)}; by default {', '.join(SHAPES)}"
    )
    parser.add_argument("--steps", type=int, default=8, help="timed steps in each round")
    parser.add_argument("--rounds", type=int, default=1, help="times that each side is started")
    parser.add_argument(
        "--precision", nargs="+", choices=["bf16", "fp32"], help="both on a CPU, and bf16 on a GPU"
    )
    parser.add_argument("--only", nargs="*", metavar="SIDE", help="the others to time beside ours")
    parser.add_argument(
        "--same-allocator",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="give every side our allocator setting",
    )
    parser.add_argument("--port", type=int, default=29533, help="for shapes with several ranks")
    parser.add_argument("--side", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--take-turns", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--result", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    unknown = set(options.shapes) - set(ALL_SHAPES)
    if unknown:
        parser.error(f"unknown shape {unknown.pop()}; choose from {', '.join(ALL_SHAPES)}")
    if min(options.steps, options.rounds) < 1:
        parser.error("--steps and --rounds must be at least 1")

    precisions = options.precision or (["bf16"] if DEVICE == "cuda" else ["bf16", "fp32"])

    if options.side is not None:
        name = options.shapes[0]
        shape = replace(ALL_SHAPES[name], precision=precisions[0])
        side = sides_of(name)[options.side]
        watch = Stopwatch(options.take_turns)
        run_side(shape, side, options.steps, options.same_allocator, watch, options.result)
        return
    print(f"{device_name()}, torch {torch.__version__}")
    best_rates = {}
    for precision in precisions:
        rates = gemm_rates(precision)
        listed = ", ".join(
            f"{name} {best / 1e9:.0f} (median {median / 1e9:.0f})"
            for name, (best, median) in rates.items()
        )
        print(f"Best GEMM rate for {precision}, GFLOP/s: {listed}")
        best_rates[precision] = max(best for best, _ in rates.values())
    all_ran = True
    for name in options.shapes or SHAPES:
        if DEVICE == "cuda" and ALL_SHAPES[name].processes > torch.cuda.device_count():
            print(f"\n{name}: skipped, it needs {ALL_SHAPES[name].processes} GPUs")
        else:
            all_ran &= compare(name, best_rates, options)
    sys.exit(not all_ran)


if __name__ == "__main__":
    main()
