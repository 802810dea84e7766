"""Batch encoding with a Hugging Face tokenizer, which is spared the words that it has seen.

A byte-level BPE tokenizer cuts text by a pattern, and never merges across a cut. So a text's ids
are those of its parts, end to end, as long as it is only parted where the pattern would cut it.
"""

import itertools
import json
import re
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import tokenizers

from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.data.tokenizers.makers import LLAMA3_PATTERN, QWEN_PATTERN

BatchEncoder = Callable[[list[str]], Sequence[Sequence[int]]]

_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

# Each of the patterns cuts before a space that follows anything but white space.
_UP_TO_A_SPACE = re.compile(r"\s*+\S++(?:[^\S ]\s*+\S*+)*+|\s++")

# About 20 MB in each worker.
MOST_WORDS = 2**17
_LONGEST_WORD = 64


def encoder_of(tokenizer: Tokenizer) -> BatchEncoder:
    if tokenizer.fast_backend:
        return batch_encoder(*tokenizer.fast_backend)
    return lambda texts: [tokenizer.tokenize(text) for text in texts]


def batch_encoder(backend: tokenizers.Tokenizer, add_specials: bool) -> BatchEncoder:
    def directly(texts: list[str]) -> list[list[int]]:
        encoded = backend.encode_batch_fast(texts, add_special_tokens=add_specials)
        return [each.ids for each in encoded]

    pattern = _known_pattern(backend)
    if pattern is None:
        return directly
    # What the tokenizer puts before and after every text.
    probe = backend.encode("a", add_special_tokens=add_specials)
    own = [place for place, added in enumerate(probe.special_tokens_mask) if not added]
    if len(own) != 1:
        return directly
    return WordByWord(backend, pattern, probe.ids[: own[0]], probe.ids[own[0] + 1 :])


def _known_pattern(backend: tokenizers.Tokenizer) -> str | None:
    """The pattern that cuts text, or `None` if a word might be encoded differently on its own."""
    is_plain_bpe = isinstance(backend.model, tokenizers.models.BPE) and not backend.model.dropout
    keeps_spaces = all(step["type"] == "NFC" for step in _steps(backend.normalizer, "normalizers"))
    reaches_over_spaces = any(
        token.lstrip or token.rstrip or token.single_word or re.search(r"\s", token.content)
        for token in backend.get_added_tokens_decoder().values()
    )
    if not is_plain_bpe or not keeps_spaces or reaches_over_spaces:
        return None
    match _steps(backend.pre_tokenizer, "pretokenizers"):
        case [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return _GPT2_PATTERN
        case [
            {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ] if regex in (LLAMA3_PATTERN, QWEN_PATTERN):
            return regex
    return None


def _steps(stage: Any, key: str) -> list[dict[str, Any]]:
    if stage is None:
        return []
    description = json.loads(stage.__getstate__())
    return description.get(key, [description])


class WordByWord:
    """Encodes only new words. Ids are kept as bytes, which are small and quick to join."""

    def __init__(
        self, backend: tokenizers.Tokenizer, pattern: str, before: list[int], after: list[int]
    ) -> None:
        self._backend = backend
        in_ascii = pattern.replace(r"\p{L}\p{N}", "A-Za-z0-9")
        in_ascii = in_ascii.replace(r"\p{L}", "[A-Za-z]").replace(r"\p{N}", "[0-9]")
        self._ascii_words = re.compile(in_ascii, re.ASCII)
        added = (token.content for token in backend.get_added_tokens_decoder().values())
        self._added_tokens = re.compile("|".join(map(re.escape, added)) or "(?!)")
        self._before = _packed(before)
        self._after = _packed(after)
        self._known: dict[str, bytes] = {}

    def _words_of(self, text: str) -> list[str]:
        # Beyond ASCII, Python and the library may disagree on what is a letter.
        follows_pattern = text.isascii() and not self._added_tokens.search(text)
        return (self._ascii_words if follows_pattern else _UP_TO_A_SPACE).findall(text)

    def __call__(self, texts: list[str]) -> list[list[int]]:
        known = self._known
        split = [self._words_of(text) for text in texts]
        new = list(set(itertools.chain.from_iterable(split)).difference(known))
        encoded = self._backend.encode_batch_fast(new, add_special_tokens=False)
        known.update(zip(new, (_packed(each.ids) for each in encoded), strict=True))
        joined = (b"".join([self._before, *map(known.__getitem__, w), self._after]) for w in split)
        sequences = [array("I", ids).tolist() for ids in joined]
        for word in new:
            if len(word) > _LONGEST_WORD:
                del known[word]
        if len(known) > MOST_WORDS:
            known.clear()  # The common words are back within a batch.
        return sequences


def _packed(ids: list[int]) -> bytes:
    return array("I", ids).tobytes()
