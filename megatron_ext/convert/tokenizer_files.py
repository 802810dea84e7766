"""Copies a tokenizer into an imported checkpoint, and exports one in transformers' format.

An exported tokenizer is kept only if transformers gives the same ids with it on a sample text.
"""

import shutil
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import transformers
from tokenizers.normalizers import NFC
from transformers.convert_slow_tokenizer import TikTokenConverter

from megatron_ext.convert.hf_config import load_json
from megatron_ext.convert.hf_files import write_json
from megatron_ext.data.tokenizers.base import Tokenizer

_VOCABULARIES = ["tokenizer.json", "tokenizer.model", "vocab.json"]
FILES = [
    *_VOCABULARIES,
    "merges.txt",
    "vocab.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
]
_SAMPLE = "The quick brown fox's 12345 jumps,\nover  the naïve café: 你好!"


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _VOCABULARIES)


def copy_tokenizer(source: Path, target: Path) -> None:
    for pattern in FILES:
        for path in source.glob(pattern):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def export_tokenizer(tokenizer: Tokenizer, args: Namespace, target: Path) -> str | None:
    """Write files that give the same ids in transformers, or return why there are none."""
    if not tokenizer.reads_text:
        return f"a {tokenizer.kind} has no vocabulary"
    with tempfile.TemporaryDirectory() as name:
        draft = Path(name)
        shutil.copyfile(target / "config.json", draft / "config.json")  # It can pick the class.
        try:
            _write(tokenizer, args, draft)
            theirs = transformers.AutoTokenizer.from_pretrained(draft, trust_remote_code=False)
        except Exception as error:  # Each library has its own ways of rejecting a file.
            return f"transformers cannot express this {tokenizer.kind} ({error})"
        encodings = [theirs.encode(_SAMPLE, add_special_tokens=each) for each in (True, False)]
        if list(tokenizer.tokenize(_SAMPLE)) not in encodings:
            return f"transformers would give other ids than this {tokenizer.kind}"
        _drop_invented_tokens(theirs, tokenizer.vocab_size, draft / "tokenizer_config.json")
        copy_tokenizer(draft, target)
    return None


def _drop_invented_tokens(theirs: Any, size: int, path: Path) -> None:
    """A family's class adds its usual special tokens, for which the model has no rows."""
    roles = theirs.special_tokens_map
    invented = [role for role in roles if getattr(theirs, f"{role}_id", 0) >= size]
    if invented:
        write_json(path, (load_json(path) if path.exists() else {}) | dict.fromkeys(invented))


def _write(tokenizer: Tokenizer, args: Namespace, folder: Path) -> None:
    """Write transformers' files for a tokenizer, by the most faithful way that its kind has."""
    inner = tokenizer.inner
    source = Path(args.tokenizer_model or args.vocab_file)
    library: Any = getattr(getattr(inner, "_tokenizer", None), "tokenizer", None)
    is_unchanged = not getattr(args, "tokenizer_special_tokens", None)
    if source.is_dir() and (source / "tokenizer_config.json").exists() and is_unchanged:
        copy_tokenizer(source, folder)
    elif hasattr(library, "save_pretrained"):  # One of transformers' own.
        library.save_pretrained(folder)
    elif hasattr(library, "serialized_model_proto"):  # SentencePiece.
        (folder / "tokenizer.model").write_bytes(library.serialized_model_proto())
        settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False, "legacy": False}
        write_json(folder / "tokenizer_config.json", settings)
    elif hasattr(inner, "special_ids"):  # One of ours, on tokenizers or tiktoken.
        backend = inner._backend if hasattr(inner, "_backend") else _from_tiktoken(inner)
        eos = None if tokenizer.eod is None else backend.id_to_token(tokenizer.eod)
        fast = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos)
        fast.save_pretrained(folder)
    else:
        raise NotImplementedError("there is no converter for it")


def _from_tiktoken(inner: Any) -> Any:
    path = inner.unique_identifiers["tokenizer_path"]
    pattern = inner._encoding._pat_str
    backend = TikTokenConverter(
        path, pattern, extra_special_tokens=[*inner.special_ids]
    ).converted()
    if inner._qwen:
        backend.normalizer = NFC()
    return backend
