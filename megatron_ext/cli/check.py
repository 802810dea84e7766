"""`megatron-ext check`."""

import dataclasses
import json
import sys
from typing import TextIO

from megatron_ext.errors import EXIT_CODE
from megatron_ext.preflight.check import Findings, check


def main(argv: list[str]) -> None:
    findings = check(argv)
    # Read from the words: they must hold even if the rest cannot be parsed.
    asked = {word.replace("_", "-") for word in argv}
    if "--json" in asked:
        print(json.dumps({"ok": not findings.errors, **dataclasses.asdict(findings)}, indent=2))
    elif asked & {"--print-command", "--print-config"}:
        _report(findings, sys.stderr)
        if not findings.errors:
            print(findings.command if "--print-command" in asked else findings.config)
    else:
        _report(findings, sys.stdout)
    if findings.errors:
        raise SystemExit(EXIT_CODE)


def _report(findings: Findings, stream: TextIO) -> None:
    rows = {
        flag if found["value"] is True else f"{flag} {found['value']}": found["source"]
        for flag, found in findings.values.items()
    }
    width = min(60, max(map(len, rows), default=0))
    for setting, source in rows.items():
        print(f"{setting:{width}}  {source}", file=stream)
    for share in findings.data:
        print(
            f"{share['split']}: {share['tokens']:,} tokens from {share['prefix']}, "
            f"{share['epochs']:.3g} epochs of its {share['available']:,}",
            file=stream,
        )
    for notice in findings.notices:
        print(f"note: {notice}", file=stream)
    stream.flush()
    for error in findings.errors:
        print(f"error: {error}", file=sys.stderr)
    if not findings.errors:
        print(f"ok: no errors, at a world size of {findings.world_size}.", file=stream)
