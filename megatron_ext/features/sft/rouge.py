"""ROUGE (Lin, 2004) as F1, on lower-case words without stemming."""

import re
from collections import Counter

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\W_{_UNSPACED}]+")


def rouge(candidate: str, reference: str) -> dict[str, float]:
    ours, theirs = (_WORD.findall(text.lower()) for text in (candidate, reference))
    scores = {}
    for size in (1, 2):
        first, second = (
            Counter(tuple(words[i : i + size]) for i in range(len(words) - size + 1))
            for words in (ours, theirs)
        )
        scores[f"rouge-{size}"] = _f1((first & second).total(), first.total(), second.total())
    return scores | {"rouge-l": _f1(_longest_common(ours, theirs), len(ours), len(theirs))}


def _f1(shared: int, first: int, second: int) -> float:
    return 2 * shared / (first + second) if shared else 0.0


def _longest_common(first: list[str], second: list[str]) -> int:
    row = [0] * (len(second) + 1)
    for word in first:
        above, row = row, [0]
        for place, other in enumerate(second):
            row.append(above[place] + 1 if word == other else max(above[place + 1], row[-1]))
    return row[-1]
