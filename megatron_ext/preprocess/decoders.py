"""Decoding with a tokenizer's own library, which loads in a fraction of Megatron's time.

These only guess at what Megatron would build from the same files. A corpus's fingerprint says
whether the guess is right.
"""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.data.tokenizers.flags import MAKERS
from megatron_ext.files.text import read_text
from megatron_ext.registry import TOKENIZERS

_SENTENCEPIECE = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer")


def quick_decoder(kind: str, files: dict[str, str]) -> Tokenizer | None:
    """`None` where it takes Megatron to read these files, or to say what is wrong with them."""
    if kind in TOKENIZERS:
        return None
    try:
        if kind in MAKERS:
            return _makers(kind, files)
        if kind in _SENTENCEPIECE:
            return Tokenizer(kind, _SentencePiece(files["tokenizer_model"]))
        if kind in ("HuggingFaceTokenizer", "SFTTokenizer"):
            return Tokenizer(kind, _HuggingFace.from_folder(files["tokenizer_model"]))
        if kind == "GPT2BPETokenizer":
            return Tokenizer(kind, _HuggingFace.from_byte_level_vocabulary(files["vocab_file"]))
    except Exception:  # Each library has its own ways of rejecting a file.
        return None
    return None


def _makers(kind: str, files: dict[str, str]) -> Tokenizer:
    from megatron_ext.data.tokenizers import makers

    config = SimpleNamespace(
        tokenizer_type=kind,
        tokenizer_model=files.get("tokenizer_model"),
        vocab_file=files.get("vocab_file"),
        merge_file=files.get("merge_file"),
        tokenizer_hf_no_include_special_tokens=False,
    )
    return getattr(makers, MAKERS[kind])(config)


class _SentencePiece:
    def __init__(self, path: str) -> None:
        from sentencepiece import SentencePieceProcessor

        self._pieces = SentencePieceProcessor(model_file=path)
        self.vocab_size = self._pieces.get_piece_size()

    def detokenize(self, ids: list[int], skip_special_tokens: bool) -> str:
        return self._pieces.decode_ids(ids)


class _HuggingFace:
    def __init__(self, vocabulary: dict[str, int], decoder: Any) -> None:
        self._tokens = {number: token for token, number in vocabulary.items()}
        self._join = decoder.decode
        self.vocab_size = len(vocabulary)

    @classmethod
    def from_folder(cls, folder: str) -> "_HuggingFace":
        import tokenizers

        backend = tokenizers.Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
        return cls(backend.get_vocab(), backend.decoder)

    @classmethod
    def from_byte_level_vocabulary(cls, path: str) -> "_HuggingFace":
        from tokenizers.decoders import ByteLevel

        return cls(json.loads(read_text(path)), ByteLevel())

    def detokenize(self, ids: list[int], skip_special_tokens: bool) -> str:
        return self._join([self._tokens[number] for number in ids if number in self._tokens])
