"""What a user would bring: reward functions, and a sampler that replays a file."""

import json
import os
from pathlib import Path


def key(*token_lists):
    return json.dumps(token_lists)


def vowels(completions, **_):
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    return [sum(map(text.count, "aeiou")) + len(text) / 7 for text in texts]


def low_ids(completion_ids):
    return [-sum(ids) / len(ids) / 100 for ids in completion_ids]


def from_column(completions, bonus, **_):
    return [{"raise": None, "nan": float("nan")}.get(each, each) + 0 for each in bonus]


def with_bonus(completions, bonus):
    return [each or 0 for each in bonus]


def never(completions, **_):
    return [None] * len(completions)


def replaying(model, options):
    """By prompt, from the file beside the run's cache."""
    answers = json.loads(Path(os.environ["MEGATRON_EXT_CACHE"], "answers.json").read_text())
    return lambda prompts, seeds: [answers[key(prompt)] for prompt in prompts]


def by_seed(model, options):
    """The same answers in any layout, of several lengths."""

    def answer(seed):
        return [1 + seed // 7**n % 250 for n in range(1 + seed % options.max_new_tokens)]

    return lambda prompts, seeds: [[*map(answer, group)] for group in seeds]
