"""A text that is tokenized in pieces has the tokens of the whole."""

import random

import pytest
import sentencepiece
import tokenizers
from tokenizers import implementations, models, normalizers, processors, trainers

from megatron_ext.inference.long_text import encode_blocks
from tests.data.samples import load, write_tiktoken

WORDS = [
    "the",
    "them",
    "then",
    "1234567",
    "it's",
    "é",
    "日本語、",
    "。",
    "<|end|>",
    "a-b",
    "x.y",
    "...",
    "😀",
]
GAPS = [" ", " ", " ", "", "  ", "\n", "\n\n", " \n ", "\t"]
_lots = random.Random(0)
TEXT = "".join(_lots.choice(WORDS) + _lots.choice(GAPS) for _ in range(4000))


def in_blocks(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


def trained(tokenizer, template=None):
    tokenizer.train_from_iterator(
        [TEXT], vocab_size=330, special_tokens=["<|end|>", "[UNK]"], show_progress=False
    )
    if template:
        tokenizer.post_processor = processors.TemplateProcessing(
            template, special_tokens=[("<|end|>", 0)]
        )
    return lambda text: tokenizer.encode(text).ids


def across_spaces():
    """As Llama 2's, it puts a space first and does not split. Its merges cross spaces too."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    steps = [normalizers.NFC(), normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    trainer = trainers.BpeTrainer(vocab_size=200, show_progress=False)
    tokenizer.train_from_iterator(in_blocks(TEXT, 200), trainer)
    return lambda text: tokenizer.encode(text).ids


def by_sentencepiece(folder):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.split("\n")),
        model_prefix=folder / "a",
        model_type="bpe",
        vocab_size=80,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(str(folder / "a.model"), add_bos=True).encode


ENCODERS = {
    "byte-level": lambda _: trained(implementations.ByteLevelBPETokenizer()),
    "framed": lambda _: trained(
        implementations.ByteLevelBPETokenizer(add_prefix_space=True), "<|end|> $A <|end|>"
    ),
    "closed": lambda _: trained(implementations.BertWordPieceTokenizer(), "$A <|end|>"),
    "across spaces": lambda _: across_spaces(),
    "sentencepiece": by_sentencepiece,
}


@pytest.mark.parametrize("kind", ENCODERS)
def test_the_tokens_are_those_of_the_whole_and_no_piece_is_long(kind, tmp_path):
    encode = ENCODERS[kind](tmp_path)
    lengths = []

    def watched(text):
        lengths.append(len(text))
        return encode(text)

    for size in (97, 1000):
        assert list(encode_blocks(in_blocks(TEXT, size), watched)) == encode(TEXT)
    assert max(lengths) < 3000 < len(TEXT) / 5
    for text in ("", "the", "the" * 1000, " " * 2000 + "the" + "\n" * 2000 + "them"):
        assert list(encode_blocks(in_blocks(text, 300), encode)) == encode(text)


def test_metas_own_cut_inside_a_word_is_kept(tmp_path):
    path = write_tiktoken(tmp_path / "tokenizer.model")
    tokenizer = load(f"--tokenizer-type Llama3Tokenizer --tokenizer-model {path}")
    text = "a " + "the " * 110_000
    found = encode_blocks(in_blocks(text, 2**16), tokenizer.tokenize, tokenizer)
    assert list(found) == tokenizer.tokenize(text)
