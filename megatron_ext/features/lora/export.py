"""A LoRA checkpoint on its way out, merged into its base."""

from argparse import Namespace
from pathlib import Path

import torch
from torch import Tensor

from megatron_ext.convert.rounding import narrowed
from megatron_ext.convert.torch_dist import CheckpointReader, Weights
from megatron_ext.features.lora.adapters import fused_rows
from megatron_ext.features.lora.targets import TABLES, is_adapter_weight, linear_parts
from megatron_ext.rules.variants import has_gated_mlp


class Merged:
    """In the precision of the run, so that a coarser base does not round the updates away."""

    def __init__(self, base: Path, adapters: Weights, model: Namespace) -> None:
        self.base = CheckpointReader(base)
        self.adapters = adapters
        self.tables = [key for key in TABLES.values() if key in adapters.shapes]
        self.whole = [key for key in adapters.shapes if not is_adapter_weight(key)]
        """Those that were trained in full: the tables, and any that a task has added."""
        self.shapes = self.base.shapes | {key: adapters.shapes[key] for key in self.whole}
        self.rank = model.lora_rank
        self.alpha = model.lora_alpha
        self.groups = model.num_query_groups
        queries = model.num_attention_heads * (2 if model.attention_output_gate else 1)
        self.parts = linear_parts(has_gated_mlp(model), queries // self.groups)
        self.dtype = adapters[next(filter(is_adapter_weight, adapters.shapes))].dtype

    def pairs(self, key: str) -> dict[str, tuple[Tensor, Tensor] | None]:
        """For each part of a linear's weight, A and B if it is adapted."""
        owner, _, linear = key.removesuffix(".weight").rpartition(".linear_")
        prefix = f"{owner}.lora_{linear}"
        pairs: dict[str, tuple[Tensor, Tensor] | None] = {}
        for part in self.parts.get(linear, {}):
            down, up = f"{prefix}.{part}_a", f"{prefix}.{part}_b"
            if down not in self.adapters.shapes:  # The halves of a routed expert share one.
                down = f"{prefix}.fc1_a"
            is_adapted = up in self.adapters.shapes
            pairs[part] = (self.adapters[down], self.adapters[up]) if is_adapted else None
        return pairs

    def __getitem__(self, key: str) -> Tensor:
        if key in self.whole:
            return self.adapters[key]
        weight = self.base[key]
        if not (pairs := {part: pair for part, pair in self.pairs(key).items() if pair}):
            return weight if key.endswith("expert_bias") else weight.to(self.dtype)
        linear = key.split(".linear_")[-1].removesuffix(".weight")
        shares = self.parts[linear]
        rows = {part: len(weight) * share // sum(shares.values()) for part, share in shares.items()}
        ups = {part: up.float() for part, (_, up) in pairs.items()}
        up = fused_rows(ups, rows, self.groups if linear == "qkv" else 1)
        update = up @ torch.cat([down for down, _ in pairs.values()]).float()
        return narrowed(weight.float() + self.alpha / self.rank * update, self.dtype, key)
