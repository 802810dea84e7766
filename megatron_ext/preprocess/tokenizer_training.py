"""Training a new tokenizer on a corpus. Both kinds can fall back on bytes, so no text is lost."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from megatron_ext.errors import UsageError, print_notices
from megatron_ext.files.atomic import replacing, write_atomically

END_OF_TEXT = "<|endoftext|>"
# All 256 bytes, so that any text can be encoded, and the special tokens.
SMALLEST_VOCABULARY = 260
_SENTENCE_CHARACTERS = 2048


def train_byte_level_bpe(texts: Iterable[str], vocab_size: int, folder: Path) -> list[str]:
    """Write a Hugging Face tokenizer into `folder`. Returns the flags that use it."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    _note_shortfall(tokenizer.get_vocab_size(), vocab_size)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT}
    # Either file alone would pass for a tokenizer, so both are written before one takes its name.
    with replacing(folder / "tokenizer.json") as draft:
        draft.write_bytes(tokenizer.to_str().encode())
        write_atomically(folder / "tokenizer_config.json", json.dumps(config, indent=2).encode())
    return ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", str(folder)]


def train_sentencepiece(texts: Iterable[str], vocab_size: int, folder: Path) -> list[str]:
    """Write a SentencePiece BPE model that loses no text. Returns the flags that use it."""
    import sentencepiece

    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=_sentences(texts),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            max_sentence_length=4 * _SENTENCE_CHARACTERS,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        needed = re.search(r"required_chars\. \d+ vs (\d+)", str(error))
        if needed:
            raise UsageError(
                f"--vocab-size {vocab_size} is too small: this corpus's characters and the 256 "
                f"bytes already take {needed[1]}."
            ) from error
        raise UsageError(f"SentencePiece cannot train on this corpus: {error}") from error
    trained = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    _note_shortfall(trained.get_piece_size(), vocab_size)
    path = folder / "tokenizer.model"
    write_atomically(path, model.getvalue())
    return ["--tokenizer-type", "GPTSentencePieceTokenizer", "--tokenizer-model", str(path)]


def _note_shortfall(size: int, wanted: int) -> None:
    if size < wanted:
        print_notices([f"this corpus yields only {size:,} tokens, not --vocab-size {wanted}."])


def _sentences(texts: Iterable[str]) -> Iterator[str]:
    # SentencePiece silently leaves out whatever is longer than its limit.
    for text in texts:
        for line in text.splitlines():
            for start in range(0, len(line), _SENTENCE_CHARACTERS):
                yield line[start : start + _SENTENCE_CHARACTERS]
