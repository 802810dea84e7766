"""`megatron-ext check`."""

import dataclasses
import sys
from collections.abc import Iterator
from typing import TextIO

from megatron_ext.errors import EXIT_CODE
from megatron_ext.files.text import strict_json
from megatron_ext.preflight.check import Findings, check
from megatron_ext.preflight.run_size import RunSize


def main(argv: list[str]) -> None:
    findings = check(argv)
    # Read from the words: they must hold even if the rest cannot be parsed.
    asked = {word.replace("_", "-") for word in argv}
    if "--json" in asked:
        print(strict_json({"ok": not findings.errors, **dataclasses.asdict(findings)}, indent=2))
    elif asked & {"--print-command", "--print-config"}:
        _report(findings, sys.stderr)
        if not findings.errors:
            print(findings.command if "--print-command" in asked else findings.config)
    else:
        _report(findings, sys.stdout)
    if findings.errors:
        raise SystemExit(EXIT_CODE)


def _report(findings: Findings, stream: TextIO) -> None:
    for error in findings.errors:
        print(f"error: {error}", file=sys.stderr, flush=True)
    for line in _lines(findings):
        print(line, file=stream)


def _lines(findings: Findings) -> Iterator[str]:
    for notice in findings.notices:
        yield f"note: {notice}"
    if not findings.errors:
        yield f"ok: no errors, at a world size of {findings.world_size}."
    if findings.size:
        yield ""
        yield from _size_lines(findings.size)
    if findings.data:
        yield ""
    for share in findings.data:
        yield (
            f"{share['split']}: {share['tokens']:,} tokens from {share['prefix']}, "
            f"{share['epochs']:.3g} epochs of its {share['available']:,}"
        )
    if "--verbose" in findings.values:
        yield ""
        yield from _value_lines(findings)


def _size_lines(size: RunSize) -> Iterator[str]:
    batch = size.global_batch_size
    step = f"{size.tokens_per_step:,} ({batch:,} samples of {size.tokens_per_step // batch:,})"
    if size.first_global_batch_size != batch:
        step += f", after a start with {size.first_global_batch_size:,} samples"
    accumulation = f"{size.accumulation_steps:,} (micro-batches of {size.micro_batch_size})"
    yield f"data-parallel size  {size.data_parallel_size:,}"
    yield f"accumulation steps  {accumulation}"
    yield f"tokens per step     {step}"
    if size.total_tokens is not None:
        yield f"total tokens        {size.total_tokens:,} ({size.steps:,} steps)"


def _value_lines(findings: Findings) -> Iterator[str]:
    rows = {
        flag if found["value"] is True else f"{flag} {found['value']}": found["source"]
        for flag, found in findings.values.items()
    }
    width = min(60, max(map(len, rows), default=0))
    for setting, source in rows.items():
        yield f"{setting:{width}}  {source}"
