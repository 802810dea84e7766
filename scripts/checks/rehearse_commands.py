"""Run `rehearse --skip-files` on each command in a JSONL file of `id`, `world_size` and `argv`."""

import argparse
import json
from pathlib import Path

from megatron_ext.compat.imports import import_megatron
from megatron_ext.errors import UsageError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", type=Path)
    parser.add_argument("--only", nargs="+", help="the ids to run")
    options = parser.parse_args()
    import_megatron()
    from megatron_ext.preflight.rehearse import rehearse

    commands = [json.loads(line) for line in options.commands.read_text().splitlines()]
    commands = [each for each in commands if not options.only or each["id"] in options.only]
    passed = 0
    for command in commands:
        try:
            size = f"--world-size={command['world_size']}"
            report, _ = rehearse([size, "--skip-files", *command["argv"]])
            outcome = f"{report.done} on {report.processes}: {report.failure or 'ok'}"
            passed += not report.failure
        except UsageError as error:
            outcome = f"refused: {' '.join(error.problems)}"
        print(f"{command['id']}: {outcome}", flush=True)
    print(f"{passed} of {len(commands)} commands pass")


if __name__ == "__main__":
    main()
