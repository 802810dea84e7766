"""Upstream's tokenizers, built from the user's own files."""

import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer
from megatron.training.config import TokenizerConfig

from megatron_ext.data.tokenizers.base import FastBackend, Tokenizer
from megatron_ext.files.text import read_text

# Upstream builds these by downloading a model's tokenizer, even when it is given the files.
_HUGGING_FACE_CONFIGS: dict[str, dict[str, Any]] = {
    "GPT2BPETokenizer": {"tokenizer_class": "GPT2Tokenizer"},
    "BertWordPieceLowerCase": {"tokenizer_class": "BertTokenizer", "do_lower_case": True},
    "BertWordPieceCase": {"tokenizer_class": "BertTokenizer", "do_lower_case": False},
}
_LONG_TEXT = "sequence-length-is-longer-than-the-specified-maximum"


def upstream_tokenizer(config: TokenizerConfig) -> Tokenizer:
    kind = config.tokenizer_type
    inner = _from_vocabulary(config) if kind in _HUGGING_FACE_CONFIGS else build_tokenizer(config)
    return Tokenizer(kind, inner, _fast_backend(getattr(inner, "_tokenizer", None)))


def _from_vocabulary(config: TokenizerConfig) -> Any:
    kind = config.tokenizer_type
    special_tokens = config.special_tokens
    if kind == "BertWordPieceCase":
        special_tokens = [f"<extra_id_{number}>" for number in range(100)]
    files = {"vocab.txt": config.vocab_file}
    if kind == "GPT2BPETokenizer":
        files = {"vocab.json": config.vocab_file, "merges.txt": config.merge_file}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer_config.json").write_text(json.dumps(_HUGGING_FACE_CONFIGS[kind]))
        for name, path in files.items():
            Path(folder, name).write_text(read_text(path), "utf-8")
        paths = {"tokenizer_model": folder, "vocab_file": None, "merge_file": None}
        as_hugging_face = dataclasses.replace(
            config, tokenizer_type="HuggingFaceTokenizer", special_tokens=special_tokens, **paths
        )
        inner = build_tokenizer(as_hugging_face)
    inner.path = kind  # Index caches are keyed on it, and every rank had its own folder.
    return inner


def _fast_backend(library: Any) -> FastBackend | None:
    backend = getattr(getattr(library, "tokenizer", None), "backend_tokenizer", None)
    if backend is None or not hasattr(library, "include_special_tokens"):
        return None
    # A call through transformers clears what tokenizer.json says about padding and truncation.
    library.text_to_ids("")
    # We cut texts into windows ourselves, so its warning about long ones would mislead.
    library.tokenizer.deprecation_warnings[_LONG_TEXT] = True
    return backend, library.include_special_tokens
