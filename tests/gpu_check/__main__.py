"""Check this machine's GPUs, and write tables for docs/hardware.md.

The stages are, most valuable first: parity, kernels, checkpoints and speed, which end within
8 minutes each, and layouts. They need one GPU, no network and no Transformer Engine.
"""

import argparse
import itertools
import os
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import torch

from tests.gpu_check import checkpoints, kernels, layouts, parity, speed
from tests.gpu_check.bench import Bench, Cell, failure_cell, is_installed

STAGES = {
    "parity": parity,
    "kernels": kernels,
    "checkpoints": checkpoints,
    "speed": speed,
    "layouts": layouts,
}
ONE_GPU_SECONDS = 450


def part(text):
    index, parts = map(int, text.split("/"))
    if not 1 <= index <= parts:
        raise ValueError(text)
    return index, parts


def parse_options():
    parser = argparse.ArgumentParser(prog="scripts/gpu_check.sh", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="all that fit, by default")
    parser.add_argument("--only", default="", help="run the rows whose names contain this")
    parser.add_argument(
        "--start-at", metavar="ROW", help="leave out a stage's rows before this one"
    )
    parser.add_argument(
        "--part", type=part, default=(1, 1), metavar="I/N", help="one of N parts of each stage"
    )
    parser.add_argument("--results", default="gpu_check.md", help="each row is added as it ends")
    parser.add_argument("--log", default="gpu_check.log", help="the runs' output is added here")
    parser.add_argument("--cpu", action="store_true", help="rehearse on a machine without a GPU")
    parser.add_argument("--no-benchmark", action="store_true", help="leave out the speed stage")
    options = parser.parse_args()
    gpus = torch.cuda.device_count()
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"no stage is called {unknown[0]}. Choose from {', '.join(STAGES)}.")
    if not gpus and not options.cpu:
        parser.error("torch finds no GPU. --cpu rehearses the check without one.")
    stages = options.stages or STAGES
    options.stages = [name for name in stages if name != "speed" or not options.no_benchmark]
    return parser, options


@contextmanager
def reporting_to(results, log):
    """Yields a function that reports a line. All other output, the ranks' too, goes to `log`."""
    for path in (results, log):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    with os.fdopen(os.dup(1), "w") as screen, open(results, "a") as file, open(log, "a") as rest:
        os.dup2(rest.fileno(), 1)
        os.dup2(rest.fileno(), 2)

        def report(line):
            for stream in (screen, file):
                print(line, file=stream, flush=True)

        yield report


def describe_machine(is_rehearsal):
    devices = "A rehearsal on a CPU"
    if not is_rehearsal:
        devices = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    libraries = {"Transformer Engine": "transformer_engine", "Apex": "amp_C"}
    found = [name for name, module in libraries.items() if is_installed(module)]
    return ", ".join([devices, f"torch {torch.__version__}", *found])


def chosen_rows(stage, options):
    rows = stage.rows(options.cpu)
    if options.start_at:
        rows = itertools.dropwhile(lambda row: row[0] != options.start_at, rows)
    rows = [(name, measure) for name, measure in rows if options.only in name]
    # Neighbours stay together, since they share their references.
    index, parts = options.part
    return rows[len(rows) * (index - 1) // parts : len(rows) * index // parts]


def run_stage(name, rows, bench, report):
    """Returns how many of its rows failed."""
    start, failures, columns = time.monotonic(), 0, STAGES[name].COLUMNS
    bench.deadline = start + (ONE_GPU_SECONDS if name != "layouts" else float("inf"))
    report(f"\n| {name} | {' | '.join(columns)} |\n" + "| --- " * (len(columns) + 1) + "|")
    for row, measure in rows:
        print(f"\n=== {name}: {row}", flush=True)
        try:
            has_time = bench.seconds_left() > 0
            cells = measure(bench) if has_time else [Cell("**out of time**: use --start-at", True)]
        except Exception as error:
            cells = [failure_cell(error)]
        failures += any(cell.has_failed for cell in cells)
        report(f"| {row} | {' | '.join(cell.text for cell in cells)} |")
    if not bench.is_rehearsal:
        bench.gpu.stop()  # The next stage starts afresh, and may need the whole GPU.
    report(f"\n{name}: {failures} of {len(rows)} failed, in {time.monotonic() - start:.0f} s.")
    return failures


def main():
    parser, options = parse_options()
    if options.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # TF32 would round fp32 products to 10 bits.
    stages = {name: chosen_rows(STAGES[name], options) for name in options.stages}
    if not any(stages.values()):
        parser.error("no row fits --only and --start-at")
    with (
        reporting_to(options.results, options.log) as report,
        tempfile.TemporaryDirectory() as folder,
        Bench(Path(folder), options.cpu) as bench,
    ):
        report(f"\n{describe_machine(options.cpu)}")
        failures = sum(
            run_stage(name, rows, bench, report) for name, rows in stages.items() if rows
        )
        report(f"\n{failures} failed. The runs' output is in {options.log}.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
