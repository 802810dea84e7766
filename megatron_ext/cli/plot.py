"""Draw the loss, throughput and other metrics of runs, from their metrics.jsonl."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_ext.arguments.options import Options
from megatron_ext.arguments.parser import build_tool_parser
from megatron_ext.arguments.parsing import read_tool_command
from megatron_ext.errors import UsageError, collecting, require
from megatron_ext.files.atomic import replacing
from megatron_ext.files.metrics import Record
from megatron_ext.files.metrics_reader import first_names, read_metrics, series

_FORMATS = (".png", ".svg", ".pdf")
_ALWAYS = ("loss", "tokens_per_second")
_NEVER = ("step", "time", "version", "tokens", "grad_norm", "tflops_per_device", "mfu")
_MOST_PANELS = 12


@dataclass
class PlotOptions(Options):
    """The runs to draw."""

    runs: list[str] | None = None
    """Folders that hold a metrics.jsonl, or such files."""

    output: str = "metrics.png"
    """The picture to write. .svg and .pdf work too."""


def main(argv: list[str]) -> None:
    parser = build_tool_parser("plot", __doc__, plot=PlotOptions)
    parser.usage = "%(prog)s RUN... [--output FILE]"
    starts_with_run = bool(argv) and not argv[0].startswith("-")
    command = read_tool_command(parser, ["--runs"] * starts_with_run + argv)
    options, problems, runs = PlotOptions.from_args(command.args), command.problems, {}
    output = Path(options.output)
    if not options.runs:
        problems.append("name the runs first: megatron-ext plot RUN... [--output FILE]")
    if output.suffix.lower() not in _FORMATS:
        problems.append(f"--output {output} must end in one of {', '.join(_FORMATS)}.")
    names: list[str] = list(_ALWAYS)
    for run in options.runs or []:
        with collecting(problems):
            more = [name for name in first_names(run) if _is_drawn(name)]
            names = list(dict.fromkeys([*names, *more]))[:_MOST_PANELS]
            runs[run] = read_metrics(run, only=names)
            if not series(runs[run], "train", "loss")[0]:
                problems.append(f"{run} has no loss on record.")
    if problems:
        raise UsageError(*problems)
    try:
        with replacing(output) as draft:
            _figure(runs, names).savefig(draft, format=output.suffix[1:].lower(), dpi=120)
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}.") from error
    print(f"wrote {output}")


def _is_drawn(name: str) -> bool:
    return name not in _NEVER and not name.endswith("learning_rate")


def _figure(runs: dict[str, list[Record]], names: list[str]) -> Any:
    rows = math.ceil(len(names) / 2)
    size = (11, 1 + 3 * rows)
    figure = require("matplotlib.figure", "plot", "plot").Figure(size, layout="constrained")
    for place, name in enumerate(names, 1):
        panel = figure.add_subplot(rows, 2, place)
        lines = []
        for records in runs.values():
            lines += panel.plot(*series(records, "train", name), ".-", markersize=2)
            style = {"color": lines[-1].get_color(), "fillstyle": "none"}
            panel.plot(*series(records, "validation", name), "o", **style)
        title = "loss (circles: validation)" if name == "loss" else name.replace("_", " ")
        panel.set_title(title, parse_math=False)  # A $ in a name is not a formula.
        panel.set(xlabel="step", ylim=0 if name == "tokens_per_second" else None)
        if name == "loss":
            for label in panel.legend(lines, list(runs)).get_texts():
                label.set_parse_math(False)
    return figure
