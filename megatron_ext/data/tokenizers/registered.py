"""A user's own tokenizer, with the rest of what Megatron and our commands ask of one."""

from collections.abc import Sequence
from typing import Any

from megatron.training.config import TokenizerConfig


class Registered:
    def __init__(self, inner: Any, config: TokenizerConfig) -> None:
        self.inner = inner
        for name in ("vocab_size", "eod", "tokenize", "detokenize"):
            if not hasattr(inner, name):
                raise ValueError(f"what its function returns has no {name}")
        # Index caches are keyed on this.
        self.unique_identifiers = {"class": config.tokenizer_type, "path": config.tokenizer_model}

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("inner"), name)

    def detokenize(self, ids: Sequence[int], skip_special_tokens: bool | None = None) -> str:
        ids = [token for token in ids if not (skip_special_tokens and token == self.eod)]
        return self.inner.detokenize(ids)
