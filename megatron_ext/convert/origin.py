"""What a checkpoint remembers of the Hugging Face model that it was imported from.

An export uses it to give back the same family, tensor names and harmless keys of config.json.
"""

import dataclasses
import json
import os
from argparse import Namespace
from dataclasses import dataclass, field
from typing import Any, Self

from megatron_ext.files.versions import require_known_version

_VERSION = 1

BUFFERS = "hf_buffers.safetensors"
"""The file for constants that older models store with their weights, such as GPT-2's masks."""


def source_name(name: str) -> str:
    """A model's name as it holds from any folder. It is stored as `hf_source`."""
    return os.path.realpath(name) if os.path.isdir(name) else name


@dataclass
class Origin:
    """The origin travels in the stored arguments, as `hf_origin`, and so survives fine-tuning."""

    config: dict[str, Any] = field(default_factory=dict)
    generation_config: dict[str, Any] | None = None
    bare_names: bool = False
    """Whether the tensors' names lacked the family's `base`."""
    stores_tied_head: bool = False
    """Whether the files had a copy of the embedding as the output layer."""

    @property
    def dtype(self) -> str | None:
        """A config that names none is from before half precision."""
        named = self.config.get("dtype") or self.config.get("torch_dtype") or "float32"
        return named if self.config and named in ("float32", "bfloat16", "float16") else None

    def dumps(self) -> str:
        return json.dumps({"version": _VERSION} | dataclasses.asdict(self))

    @classmethod
    def of(cls, args: Namespace) -> Self:
        fields = json.loads(getattr(args, "hf_origin", "{}"))
        require_known_version(fields.pop("version", _VERSION), _VERSION, "this imported checkpoint")
        return cls(**fields)
