"""Run `check --skip-files` on each command in a JSONL file of `id`, `world_size` and `argv`."""

import json
import sys
from pathlib import Path

from megatron_ext.compat.imports import import_megatron


def main(path: str) -> None:
    import_megatron()
    from megatron_ext.arguments.parsing import read_command
    from megatron_ext.preflight.check import check

    commands = [json.loads(line) for line in Path(path).read_text().splitlines()]
    parsed = passed = 0
    for command in commands:
        parsed += not read_command(command["argv"]).problems
        size = f"--world-size={command['world_size']}"
        errors = check([size, "--skip-files", *command["argv"]]).errors
        passed += not errors
        for error in errors:
            print(f"{command['id']}: {error}")
    print(f"{len(commands)} commands: {parsed} parse, {passed} pass")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"usage: {sys.argv[0]} COMMANDS.jsonl")
    main(sys.argv[1])
