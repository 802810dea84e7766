"""The tokenizer that the rest of the product and Megatron see."""

import hashlib
import re
from functools import cached_property
from typing import Any

FastBackend = tuple[Any, bool]
"""A tokenizer of Hugging Face's Rust library, and whether it is to add special tokens."""

# Control tokens are spelled differently by each library that can load the same vocabulary.
_CONTROL_TOKEN = re.compile(r"<.*>|\[[A-Z]+\]|⁇")


class Tokenizer:
    """Wraps anything with Megatron's tokenizer interface, and adds an identity."""

    def __init__(self, kind: str, inner: Any, fast_backend: FastBackend | None = None) -> None:
        self.kind = kind
        self.inner = inner
        self.fast_backend = fast_backend
        self.vocab_size: int = inner.vocab_size
        try:
            eod = inner.eod
        except (AttributeError, NotImplementedError):
            eod = None
        self.eod: int | None = eod if eod is not None and eod >= 0 else None

    def __getattr__(self, name: str) -> Any:
        if name == "inner":  # Not set yet while a copy is being made.
            raise AttributeError(name)
        try:
            return getattr(self.inner, name)
        except TypeError as error:  # Upstream looks up the id of a special token that is not set.
            raise AttributeError(name) from error

    @property
    def reads_text(self) -> bool:
        """The null tokenizers take ids as they are, whichever tokenizer made them."""
        return not self.kind.startswith("Null")

    def tokenize_bare(self, text: str) -> list[int]:
        """A text's own ids, without the special tokens that are put around every text."""
        ids = list(self.inner.tokenize(text))
        if self.reads_text:
            for special in self.inner.tokenize(""):
                ids.remove(special)
        return ids

    def appends_eod(self) -> bool:
        """Whether each encoding already ends in the end-of-document token."""
        # The empty text alone would mistake a leading token for it, and "a" alone its own id.
        endings = (list(self.inner.tokenize(text))[-1:] for text in ("", "a"))
        return self.reads_text and all(ending == [self.eod] for ending in endings)

    def fingerprint(self, largest_id: int) -> str:
        """A digest of what the ids up to `largest_id` mean, whatever files they were read from."""
        return hashlib.sha256("\0".join(self._pieces[: largest_id + 1]).encode()).hexdigest()

    @cached_property
    def _pieces(self) -> list[str]:
        pieces = (self._piece(token).strip() for token in range(self.vocab_size))
        return ["" if _CONTROL_TOKEN.fullmatch(piece) else piece for piece in pieces]

    def _piece(self, token: int) -> str:
        try:
            return self.inner.detokenize([token], skip_special_tokens=False)
        except (KeyError, IndexError):  # A gap in the vocabulary.
            return ""
