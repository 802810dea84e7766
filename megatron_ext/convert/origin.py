"""What a checkpoint remembers of the model that it was imported from."""

import dataclasses
import json
from argparse import Namespace
from dataclasses import dataclass, field
from typing import Any, Self

from megatron_ext.errors import UsageError

_VERSION = 1

BUFFERS = "hf_buffers.safetensors"
"""Beside the imported weights: constants that older files store, such as GPT-2's causal masks."""


@dataclass
class Origin:
    """It travels in the stored arguments, as `hf_origin`, and so survives fine-tuning."""

    config: dict[str, Any] = field(default_factory=dict)
    generation_config: dict[str, Any] | None = None
    bare_names: bool = False
    """The tensors' names lacked the family's `base`."""
    stores_tied_head: bool = False

    def dumps(self) -> str:
        return json.dumps({"version": _VERSION} | dataclasses.asdict(self))

    @classmethod
    def of(cls, args: Namespace) -> Self:
        fields = json.loads(getattr(args, "hf_origin", "{}"))
        if fields.pop("version", _VERSION) > _VERSION:
            raise UsageError("a later megatron_ext imported this checkpoint. Upgrade to export it.")
        return cls(**fields)
