"""The tokenizers of Llama 3, Qwen and DeepSeek, from their makers' files, without their code."""

from __future__ import annotations

import base64
import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tiktoken
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from megatron_ext.data.tokenizers.base import FastBackend, Tokenizer
from megatron_ext.files.text import read_text

if TYPE_CHECKING:  # `inspect` decodes with these, and does not wait for Megatron.
    from megatron.training.config import TokenizerConfig

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_PATTERN = LLAMA3_PATTERN.replace("{1,3}", "")
_LLAMA3_NAMED = (
    "begin_of_text end_of_text reserved_special_token_0 reserved_special_token_1 "
    "finetune_right_pad_id step_id start_header_id end_header_id eom_id eot_id python_tag image"
)
_LLAMA3_SPECIALS = [
    *(f"<|{name}|>" for name in _LLAMA3_NAMED.split()),
    *(f"<|reserved_special_token_{number}|>" for number in range(2, 246)),
]
_QWEN_SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_QWEN_EXTRAS = [f"<|extra_{number}|>" for number in range(205)]
_DEEPSEEK_BOS = "<\uff5cbegin\u2581of\u2581sentence\uff5c>"
_DEEPSEEK_EOS = "<\uff5cend\u2581of\u2581sentence\uff5c>"

# Meta cuts text at these lengths, since tiktoken's regular expressions overflow beyond them.
_LONGEST_TEXT = 400_000
_LONGEST_RUN = 25_000
_LONG_RUNS = re.compile(rf"(?<!\s)\s{{{_LONGEST_RUN + 1},}}|(?<!\S)\S{{{_LONGEST_RUN + 1},}}")


class _Encoding:
    """The part of Megatron's tokenizer interface that GPT training uses."""

    vocab_size: int
    eod: int | None
    unique_identifiers: dict[str, Any]
    fast_backend: FastBackend | None = None

    @property
    def eos(self) -> int | None:
        return self.eod


class _Tiktoken(_Encoding):
    def __init__(self, text: str, pattern: str, specials: list[str], eod: str, qwen: bool) -> None:
        lines = (line.split() for line in text.splitlines() if line.strip())
        try:
            ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        except ValueError as error:
            raise ValueError("expected a tiktoken file, with lines of base64 and a rank") from error
        every_byte = all(bytes([byte]) in ranks for byte in range(256))
        if not every_byte or sorted(ranks.values()) != list(range(len(ranks))):
            raise ValueError("the tiktoken file lacks some of its tokens")
        special_ids = {token: len(ranks) + index for index, token in enumerate(specials)}
        self._encoding = tiktoken.Encoding(
            "maker", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special_ids
        )
        self._qwen = qwen
        self._first_special = len(ranks)
        self.vocab_size = self._encoding.n_vocab
        self.eod = special_ids[eod]
        self.special_ids = special_ids

    def tokenize(self, text: str) -> list[int]:
        if not self._qwen:  # Meta encodes the text of a special token as plain text.
            return [id_ for piece in _pieces(text) for id_ in self._encoding.encode_ordinary(piece)]
        text = unicodedata.normalize("NFC", text)
        try:
            return self._encoding.encode(text, allowed_special="all")
        except ValueError:  # Qwen's own code fails on such a text, so there is nothing to match.
            encode = self._encoding.encode
            return [id_ for piece in _pieces(text) for id_ in encode(piece, allowed_special="all")]

    def detokenize(self, ids: Sequence[int], skip_special_tokens: bool | None = None) -> str:
        kept = [id_ for id_ in ids if id_ < self._first_special] if skip_special_tokens else ids
        return self._encoding.decode(kept)


def _pieces(text: str) -> list[str]:
    if len(text) <= _LONGEST_RUN:
        return [text]
    pieces = []
    for offset in range(0, len(text), _LONGEST_TEXT):
        part = text[offset : offset + _LONGEST_TEXT]
        start = 0
        for run in _LONG_RUNS.finditer(part):
            for cut in range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN):
                pieces.append(part[start:cut])
                start = cut
        pieces.append(part[start:])
    return pieces


class _HuggingFace(_Encoding):
    def __init__(self, backend: tokenizers.Tokenizer, eod: str, add_specials: bool) -> None:
        backend.no_padding()
        backend.no_truncation()
        self._backend = backend
        self._add_specials = add_specials
        self.fast_backend = backend, add_specials
        self.vocab_size = max(backend.get_vocab().values()) + 1
        self.eod = backend.token_to_id(eod)
        self.special_ids = {t.content: id_ for id_, t in backend.get_added_tokens_decoder().items()}

    def tokenize(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=self._add_specials).ids

    def detokenize(self, ids: Sequence[int], skip_special_tokens: bool | None = None) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=bool(skip_special_tokens))


def _find(given: str, *names: str) -> Path:
    """`given`, or the first of `names` in it if it is a folder."""
    if not Path(given).is_dir():
        return Path(given)
    for name in names:
        if Path(given, name).is_file():
            return Path(given, name)
    raise ValueError(f"the folder has none of {', '.join(names)}")


def _settings_beside(path: Path) -> dict[str, Any]:
    settings = path.with_name("tokenizer_config.json")
    return json.loads(read_text(settings)) if settings.exists() else {}


def _token_in(settings: dict[str, Any], name: str) -> str | None:
    token = settings.get(name)
    return token["content"] if isinstance(token, dict) else token


def _named_eod(backend: tokenizers.Tokenizer, path: Path, makers: str) -> str:
    """The maker's end of text. A chat model's config names the end of a turn instead."""
    if backend.token_to_id(makers) is not None:
        return makers
    return _token_in(_settings_beside(path), "eos_token") or "<|endoftext|>"


def _wrapped(config: TokenizerConfig, path: Path, encoding: _Encoding) -> Tokenizer:
    encoding.unique_identifiers = {"class": config.tokenizer_type, "tokenizer_path": str(path)}
    return Tokenizer(config.tokenizer_type, encoding, encoding.fast_backend)


def llama3(config: TokenizerConfig) -> Tokenizer:
    eod = "<|end_of_text|>"
    names = ("tokenizer.model", "original/tokenizer.model", "tokenizer.json")
    path = _find(config.tokenizer_model, *names)
    text = read_text(path)
    if not text.lstrip().startswith("{"):
        return _wrapped(config, path, _Tiktoken(text, LLAMA3_PATTERN, _LLAMA3_SPECIALS, eod, False))
    backend = tokenizers.Tokenizer.from_str(text)
    backend.encode_special_tokens = True  # As plain text, the same as from Meta's file.
    return _wrapped(config, path, _HuggingFace(backend, _named_eod(backend, path, eod), False))


def qwen(config: TokenizerConfig) -> Tokenizer:
    eod = _QWEN_SPECIALS[0]
    merges: Path | None
    if config.vocab_file and config.merge_file:
        path = Path(config.vocab_file)
        merges = Path(config.merge_file)
    else:
        names = ("tokenizer.json", "qwen.tiktoken", "vocab.json")
        path = _find(config.tokenizer_model or config.vocab_file, *names)
        merges = path.with_name("merges.txt") if path.name == "vocab.json" else None
    if merges:
        return _wrapped(config, path, _HuggingFace(_qwen_from_vocabulary(path, merges), eod, False))
    text = read_text(path)
    if text.lstrip().startswith("{"):
        backend = tokenizers.Tokenizer.from_str(text)
        return _wrapped(config, path, _HuggingFace(backend, _named_eod(backend, path, eod), False))
    specials = _QWEN_SPECIALS + _QWEN_EXTRAS
    return _wrapped(config, path, _Tiktoken(text, QWEN_PATTERN, specials, eod, True))


def _qwen_from_vocabulary(vocabulary: Path, merges: Path) -> tokenizers.Tokenizer:
    lines = read_text(merges).split("\n")
    split = (line.split(" ") for line in lines if line and not line.startswith("#version"))
    pairs = [(left, right) for left, right in split]
    backend = tokenizers.Tokenizer(models.BPE(json.loads(read_text(vocabulary)), pairs))
    backend.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(tokenizers.Regex(QWEN_PATTERN), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_QWEN_SPECIALS)
    added = _settings_beside(vocabulary).get("added_tokens_decoder", {})
    for number in sorted(added, key=int):
        token = added[number]["content"]
        backend.add_special_tokens([token])
        if backend.token_to_id(token) != int(number):
            raise ValueError(f"tokenizer_config.json's id {number} for {token} does not fit")
    return backend


def deepseek(config: TokenizerConfig) -> Tokenizer:
    path = _find(config.tokenizer_model, "tokenizer.json")
    backend = tokenizers.Tokenizer.from_str(read_text(path))
    settings = _settings_beside(path)
    # These override tokenizer.json, as they do for DeepSeek's class.
    if "add_bos_token" in settings or settings.get("add_eos_token"):
        added = {
            name: _token_in(settings, f"{name}_token") or usual
            for name, usual in (("bos", _DEEPSEEK_BOS), ("eos", _DEEPSEEK_EOS))
            if settings.get(f"add_{name}_token")
        }
        backend.post_processor = processors.TemplateProcessing(
            single=[name for name in ("bos", "$A", "eos") if name in (*added, "$A")],
            special_tokens=[
                {"id": name, "ids": [backend.token_to_id(token)], "tokens": [token]}
                for name, token in added.items()
            ],
        )
    eod = _token_in(settings, "eos_token") or _named_eod(backend, path, _DEEPSEEK_EOS)
    add_specials = not config.tokenizer_hf_no_include_special_tokens
    return _wrapped(config, path, _HuggingFace(backend, eod, add_specials))
