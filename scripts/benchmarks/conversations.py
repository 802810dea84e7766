"""Random conversations and their tokenizer, for both sides of the SFT benchmark."""

import json
import random
from pathlib import Path

from shapes import Shape

_ROWS = 600
# The medians of log-normal lengths, in tokens.
_PROMPT, _ANSWER = 100, 150


def write_conversations(shape: Shape, folder: Path) -> None:
    """A word is a token. Leaves `chats.jsonl`, and a tokenizer in the same folder."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = [f"w{number}" for number in range(shape.vocabulary - 1)]
    ids = {word: number for number, word in enumerate([*words, "<end>"])}
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token="<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)

    draws = random.Random(0)

    def text(median: int) -> str:
        length = min(median * draws.lognormvariate(0, 0.7), shape.sequence / 2 - 1)
        return " ".join(draws.choices(words, k=max(1, int(length))))

    rows = [{"prompt": text(_PROMPT), "response": " " + text(_ANSWER)} for _ in range(_ROWS)]
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
