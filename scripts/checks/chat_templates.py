"""Compare SFT's masks with the marks in TRL's chat templates, on seeded random conversations.

    pip install --no-deps --target trl trl==1.12.0
    python scripts/checks/chat_templates.py trl/trl/chat_templates

A marked template is its own reference: the tokens that we train must be those that it marks, but
for the differences that docs/conversations.md explains. An unmarked original must put each answer
after the prompt that generation gives it, and train its words and nobody else's.
"""

import argparse
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from megatron_ext.compat.imports import import_megatron

sys.path.insert(0, str(Path(__file__).parents[2]))
import_megatron()

from megatron_ext.files.records import InvalidRecord  # noqa: E402
from tests.chat import templates  # noqa: E402


def judge(path: Path, count: int) -> Counter[str]:
    verdicts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        encoder = templates.byte_encoder(path.read_text(), Path(folder))
    is_marked = "endgeneration" in path.read_text()
    dice = random.Random(0)
    for _ in range(count):
        row: dict[str, Any] = templates.random_row(dice)
        try:
            verdicts.update(templates.own_faults(encoder, row))
            verdicts.update(templates.differences_from_marks(encoder, row) if is_marked else [])
            verdicts["rendered"] += 1
        except InvalidRecord:  # Many templates take no system message, or no tools.
            verdicts["refused by the template"] += 1
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of .jinja files")
    parser.add_argument("--conversations", type=int, default=100, help="for each template")
    parser.add_argument("--only", default="", help="the templates whose names contain this")
    options = parser.parse_args()
    failed = 0
    paths = sorted(options.folder.glob(f"*{options.only}*.jinja".replace("**", "*")))
    for path in paths:
        verdicts = judge(path, options.conversations)
        failed += not verdicts["rendered"] or any(each.startswith("WRONG") for each in verdicts)
        print(f"{path.stem}: {'; '.join(f'{n} {each}' for each, n in sorted(verdicts.items()))}")
    print(f"{len(paths) - failed} of {len(paths)} templates agree.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
