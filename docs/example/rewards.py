"""A reward function, for docs/grpo.md and docs/ppo.md."""


def right_and_short(completions, answer, **_):
    """`answer` is a column of prompts.jsonl."""
    pairs = zip(completions, answer, strict=True)
    return [(right in text) - len(text) / 100 for text, right in pairs]
