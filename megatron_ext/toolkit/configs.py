"""Copies of a transformer's config with other values."""

import copy
from typing import Any

from megatron.core.transformer import TransformerConfig


def changed(config: TransformerConfig, kind: type | None = None, **values: Any) -> Any:
    """A copy. `dataclasses.replace` would derive values from those already derived."""
    config = copy.copy(config)
    config.__class__ = kind or type(config)
    vars(config).update(values)
    return config
