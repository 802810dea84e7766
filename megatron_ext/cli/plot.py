"""Draw the loss and throughput of runs, from their metrics.jsonl."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_ext.arguments.options import Options
from megatron_ext.arguments.parser import build_tool_parser
from megatron_ext.arguments.parsing import read_tool_command
from megatron_ext.errors import UsageError, collecting, require
from megatron_ext.files.atomic import replacing
from megatron_ext.files.metrics import Record, read_metrics, series

_FORMATS = (".png", ".svg", ".pdf")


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
    for run in options.runs or []:
        with collecting(problems):
            runs[run] = read_metrics(run, only=("loss", "tokens_per_second"))
            if not series(runs[run], "train", "loss")[0]:
                problems.append(f"{run} has no loss on record.")
    if problems:
        raise UsageError(*problems)
    try:
        with replacing(output) as draft:
            _figure(runs).savefig(draft, format=output.suffix[1:].lower(), dpi=120)
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}.") from error
    print(f"wrote {output}")


def _figure(runs: dict[str, list[Record]]) -> Any:
    figure = require("matplotlib.figure", "plot", "plot").Figure((11, 4), layout="constrained")
    loss, speed = figure.subplots(1, 2)
    lines = []
    for records in runs.values():
        lines += loss.plot(*series(records, "train", "loss"), ".-", markersize=2)
        color = lines[-1].get_color()
        loss.plot(*series(records, "validation", "loss"), "o", color=color, fillstyle="none")
        speed.plot(*series(records, "train", "tokens_per_second"), ".-", markersize=2, color=color)
    loss.set(title="loss (circles: validation)", xlabel="step")
    speed.set(title="tokens per second", xlabel="step", ylim=0)
    for label in loss.legend(lines, list(runs)).get_texts():
        label.set_parse_math(False)  # A $ in a folder's name is not a formula.
    return figure
