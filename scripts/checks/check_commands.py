"""Run `check --skip-files` on each command in a JSONL file.

A line has an `id`, a `world_size`, an `argv` and, optionally, the job's variables in `env`.
"""

import argparse
import json
import os
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from megatron_ext.compat.imports import import_megatron
from megatron_ext.errors import UsageError
from megatron_ext.launch.environment import restoring_environment

Judge = Callable[[list[str]], tuple[str, str]]
"""Takes a command's words. Gives "pass", "refused" or "failed", and what there is to say."""


def judge_all(judge: Judge, description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("commands", type=Path)
    parser.add_argument("--only", nargs="+", help="the ids to run")
    options = parser.parse_args()
    import_megatron()

    commands = [json.loads(line) for line in options.commands.read_text().splitlines()]
    commands = [each for each in commands if not options.only or each["id"] in options.only]
    outcomes: Counter[str] = Counter()
    for command in commands:
        words = [f"--world-size={command['world_size']}", "--skip-files", *command["argv"]]
        with restoring_environment():
            os.environ.update({name: str(text) for name, text in command.get("env", {}).items()})
            try:
                outcome, details = judge(words)
            except UsageError as error:
                outcome, details = "refused", " ".join(error.problems)
            except Exception:
                outcome, details = "traceback", traceback.format_exc()
        outcomes[outcome] += 1
        print(f"{command['id']}: {outcome} {details}", flush=True)
    counts = (f"{outcomes[each]} {each}" for each in ("pass", "refused", "failed", "traceback"))
    print(f"{len(commands)} commands: {', '.join(counts)}")


def _check(words: list[str]) -> tuple[str, str]:
    from megatron_ext.preflight.check import check

    errors = check(words).errors
    return "refused" if errors else "pass", " ".join(errors)


if __name__ == "__main__":
    judge_all(_check, __doc__)
