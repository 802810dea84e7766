"""How well a classifier did."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def measure(words: Sequence[str], labels: Sequence[int], guesses: Sequence[int]) -> dict[str, Any]:
    confusion = np.zeros((len(words), len(words)), int)
    np.add.at(confusion, (list(labels), list(guesses)), 1)
    right, given, guessed = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
    return {
        "texts": len(labels),
        "accuracy": float(right.sum() / len(labels)),
        "majority": float(given.max() / len(labels)),
        "f1": dict(zip(words, (2 * right / (given + guessed).clip(min=1)).tolist(), strict=True)),
        "confusion": confusion.tolist(),
    }


def as_text(title: str, found: dict[str, Any]) -> str:
    width = max(7, *map(len, found["f1"]))
    lines = [
        f"{title}: accuracy {found['accuracy']:.1%} on {found['texts']:,} texts; the commonest "
        f"class has {found['majority']:.1%}. Rows are labels, and columns are predictions.",
        "  ".join(f"{cell:>{width}}" for cell in ["", *found["f1"], "F1"]),
    ]
    for (word, f1), counts in zip(found["f1"].items(), found["confusion"], strict=True):
        lines.append("  ".join(f"{cell:>{width}}" for cell in [word, *counts, f"{f1:.3f}"]))
    return "\n".join(lines)
