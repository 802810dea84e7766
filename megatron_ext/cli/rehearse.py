"""`megatron-ext rehearse`."""

import dataclasses
import textwrap

from megatron_ext.files.text import strict_json
from megatron_ext.preflight.rehearse import Rehearsal, rehearse


def main(argv: list[str]) -> None:
    report, options = rehearse(argv)
    if options.json:
        print(strict_json({"ok": not report.failure, **dataclasses.asdict(report)}, indent=2))
    else:
        _print(report)
    if report.failure:
        raise SystemExit(1)


def _print(report: Rehearsal) -> None:
    _print_row("shrunk", report.shrunk)
    _print_row("not tried", report.untried)
    for number, toy in enumerate(report.toys, start=1):
        processes = f"{toy.processes} process{'es' if toy.processes > 1 else ''}"
        kinds = f"{' x '.join(toy.parallelism)} parallelism on " if toy.parallelism else ""
        _print_row(f"toy {number}", [kinds + processes])
        _print_row("  done", toy.done)
        _print_row("  losses", [f"{loss:.3f}" for loss in toy.losses])
    count = len(report.toys)
    if report.failure:
        print(f"error: toy {count} failed: {report.failure}\nThe whole log is in {report.log}")
    else:
        print("ok: the toy ran." if count == 1 else f"ok: all {count} toys ran.")


def _print_row(title: str, items: list[str]) -> None:
    text = ", ".join(items) or "nothing"
    lines = textwrap.wrap(text, 99, break_on_hyphens=False)
    print(title.ljust(11) + f"\n{'':11}".join(lines))
