"""Encoding word by word gives the library's ids, or is not used."""

import functools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

from megatron_ext.preprocess import batch_encoding as batches

PARTS = [*"  \n\n\r\t\x1c\x85\xa0\u3000\u2000\u180ea1.'s你\u0301", "<s>", "'ll", "'S", "\v"]
ASCII = [part for part in PARTS if part.isascii() and part != "<s>"]
PATTERNS = {"gpt2": None, "llama3": batches.LLAMA3_PATTERN, "qwen": batches.QWEN_PATTERN}


def made_of(parts):
    return st.lists(st.sampled_from(parts), min_size=5, max_size=40).map("".join)


@functools.cache
def trained(pattern):
    """With merges for all that the pattern lets meet, so that a wrong cut changes the ids."""
    backend, lots = Tokenizer(models.BPE()), random.Random(0)
    bytes_ = ByteLevel(add_prefix_space=False, use_regex=not pattern)
    backend.pre_tokenizer = (
        Sequence([Split(Regex(pattern), "isolated"), bytes_]) if pattern else bytes_
    )
    trainer = trainers.BpeTrainer(
        vocab_size=2000,
        special_tokens=["<s>"],
        initial_alphabet=ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(("".join(lots.choices(PARTS, k=30)) for _ in range(1000)), trainer)
    return backend.to_str()


@pytest.mark.parametrize("design", PATTERNS)
def test_the_ids_are_the_librarys(design, monkeypatch):
    monkeypatch.setattr(batches, "MOST_WORDS", 50)
    backend = Tokenizer.from_str(trained(PATTERNS[design]))
    if design == "qwen":
        backend.normalizer = normalizers.NFC()
    if design == "llama3":
        backend.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 0)]
        )
    encode = batches.batch_encoder(backend, True)
    assert isinstance(encode, batches.WordByWord)

    @settings(max_examples=200)
    @given(
        st.lists(
            made_of(PARTS) | made_of(ASCII) | st.text() | st.text(st.characters(max_codepoint=127))
        )
    )
    def agrees(texts):
        assert encode(texts) == [backend.encode(text).ids for text in texts]

    agrees()


@pytest.mark.parametrize(
    "change",
    [
        lambda backend: backend.add_tokens(["a a"]),
        lambda backend: backend.add_tokens([AddedToken("1", rstrip=True)]),
        lambda backend: setattr(backend, "normalizer", normalizers.Strip()),
        lambda backend: setattr(backend, "pre_tokenizer", ByteLevel(add_prefix_space=True)),
        lambda backend: setattr(backend, "pre_tokenizer", ByteLevel(False, use_regex=False)),
    ],
)
def test_other_designs_are_encoded_whole(change):
    backend, text = Tokenizer.from_str(trained(None)), "a a 1 a\na."
    change(backend)
    encode = batches.batch_encoder(backend, True)
    assert not isinstance(encode, batches.WordByWord) and encode([text]) == [
        backend.encode(text).ids
    ]
