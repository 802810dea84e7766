"""`megatron-ext rehearse`."""

import dataclasses
import json
import textwrap
from typing import Any

from megatron_ext.preflight.rehearse import rehearse


def main(argv: list[str]) -> None:
    report, options = rehearse(argv)
    if options.json:
        print(json.dumps({"ok": not report.failure, **dataclasses.asdict(report)}, indent=2))
    else:
        rows = {
            "shrunk": report.shrunk,
            "not tried": report.untried,
            "done": report.done,
            "losses": [f"{loss:.3f}" for loss in report.losses],
        }
        for title, items in rows.items():
            indents: Any = {"initial_indent": title.ljust(11), "subsequent_indent": " " * 11}
            print(
                textwrap.fill(", ".join(items) or "nothing", 110, break_on_hyphens=False, **indents)
            )
        verdict = f"ok: the toy ran on {report.processes} process{'es' * (report.processes > 1)}."
        print(f"error: the toy failed:\n{report.failure}" if report.failure else verdict)
    if report.failure:
        raise SystemExit(1)
