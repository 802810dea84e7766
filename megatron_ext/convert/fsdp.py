"""Reads the weights of a checkpoint in Megatron FSDP's format, `fsdp_dtensor`.

It has the modules' own names, each layer and expert apart, and the two halves of SwiGLU's first
linear as two tensors.
"""

import re
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint

from megatron_ext.checkpoints.other_kernels import unfused_name
from megatron_ext.compat.storages import on_the_host
from megatron_ext.convert.torch_dist import CheckpointReader

_STORED = re.compile(r"model\.(?:module\.)*(.+?)(_[wv])?")
_HALVES = {None: 0, "_w": 0, "_v": 1}


def read_args(folder: Path) -> Namespace:
    state: dict[str, Any] = {"args": None}
    with warnings.catch_warnings(action="ignore"), on_the_host():
        checkpoint.load(state, checkpoint_id=folder, no_dist=True)
    return state["args"]


class FSDPWeights:
    """The `Weights` in one step's folder, in the precision that the model computed with."""

    def __init__(self, folder: Path) -> None:
        self.args = read_args(folder)
        self._reader = CheckpointReader(folder)
        self._parts: dict[str, list[str]] = {}
        found = filter(None, map(_STORED.fullmatch, self._reader.shapes))
        for match in sorted(found, key=lambda match: _HALVES[match[2]]):
            key = unfused_name(match[1]).replace(".experts.local_experts.", ".experts.")
            self._parts.setdefault(key, []).append(match[0])
        if not self.args.untie_embeddings_and_output_weights:
            self._parts.pop("output_layer.weight", None)
        self.shapes: dict[str, tuple[int, ...]] = {}
        for key, names in self._parts.items():
            rows, *rest = self._reader.shapes[names[0]]
            self.shapes[key] = (rows * len(names), *rest)

    def __getitem__(self, key: str) -> Tensor:
        weight = torch.cat([self._reader[name] for name in self._parts[key]])
        # What is stored is the optimizer's fp32 copy. The routers' bias is fp32 in the model too.
        return weight if key.endswith(".expert_bias") else weight.to(self.args.params_dtype)
