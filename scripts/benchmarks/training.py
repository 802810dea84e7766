"""Time training steps side by side, on the GPU if there is one. docs/performance.md has results."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from shapes import ALL_SHAPES, SHAPES, Side
from sides import DEVICE, gemm_rates, run_side

from megatron_ext.launch import host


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
    shape_name: str, precision: str, index: int, options: argparse.Namespace
) -> dict[str, Any]:
    launcher = [sys.executable]
    processes = ALL_SHAPES[shape_name].processes
    if processes > 1:
        launcher += ["-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={options.port}"]
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [*launcher, __file__, shape_name, f"--steps={options.steps}"]
        if not options.same_allocator:
            command.append("--no-same-allocator")
        command += [f"--precision={precision}", f"--side={index}", f"--result={result}"]
        finished = subprocess.run(command, capture_output=True, text=True)
        if finished.returncode:
            print(f"{finished.stdout}{finished.stderr}", file=sys.stderr)
            return {}
        return json.loads(result.read_text())


def compare(shape_name: str, precision: str, rate: float, options: argparse.Namespace) -> bool:
    """Print the shape's table, and return whether every side ran."""
    sides = sides_of(shape_name)
    for side in set(ALL_SHAPES[shape_name].sides) - set(sides):
        print(f"\n{shape_name}: {side.name} is left out. It needs: pip install {side.library}")
    if options.only is not None:
        sides[1:] = [side for side in sides[1:] if side.name in options.only]
    indices = [sides_of(shape_name).index(side) for side in sides]
    # Sides take turns, so that a slow spell of the machine does not fall on one of them.
    rounds = [
        [measure(shape_name, precision, index, options) for index in indices]
        for _ in range(options.rounds)
    ]
    results = dict(zip(sides, zip(*rounds, strict=True), strict=True))
    failed = [side for side, runs in results.items() if not all(runs)]
    if failed:
        print(f"\n{shape_name}: failed on {', '.join(side.name for side in failed)}")
    if sides[0] in failed:
        return False
    sides = [side for side in sides if side not in failed]
    by_side = [results[side] for side in sides]
    seconds = [statistics.median(s for run in runs for s in run["seconds"]) for runs in by_side]
    peaks = [statistics.median(run["peak_bytes"] for run in runs) for runs in by_side]
    # Ranks on a CPU share the cores that the rate was measured on. On GPUs each has its own.
    devices = ALL_SHAPES[shape_name].processes if DEVICE == "cuda" else 1
    flops = rounds[0][0]["flops"] / devices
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
    parser.add_argument("--steps", type=int, default=5, help="timed steps in each round")
    parser.add_argument("--rounds", type=int, default=2, help="times that each side is started")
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
        run_side(shape, side, options.steps, options.same_allocator, options.result)
        return
    print(f"{device_name()}, torch {torch.__version__}")
    all_ran = True
    for precision in precisions:
        rates = gemm_rates(precision)
        listed = ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in rates.items())
        print(f"\nGEMM rate for {precision}, GFLOP/s: {listed}")
        for name in options.shapes or SHAPES:
            if DEVICE == "cuda" and ALL_SHAPES[name].processes > torch.cuda.device_count():
                print(f"\n{name}: skipped, it needs {ALL_SHAPES[name].processes} GPUs")
            else:
                all_ran &= compare(name, precision, max(rates.values()), options)
    sys.exit(not all_ran)


if __name__ == "__main__":
    main()
