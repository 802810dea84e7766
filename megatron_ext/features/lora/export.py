"""A LoRA checkpoint on its way out: merged into its base, or as a PEFT adapter."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from megatron_ext.convert.hf_files import write_json
from megatron_ext.convert.tensor_map import Link
from megatron_ext.convert.torch_dist import CheckpointReader, Weights
from megatron_ext.features.lora import peft
from megatron_ext.features.lora.adapters import fused_rows, is_adapter_weight, linear_parts


class Merged:
    """In the precision of the run, so that a coarser base does not round the updates away."""

    def __init__(self, base: Path, adapters: Weights, model: Namespace) -> None:
        self.base = CheckpointReader(base)
        self.adapters = adapters
        self.shapes = self.base.shapes
        self.rank = model.lora_rank
        self.alpha = model.lora_alpha
        self.groups = model.num_query_groups
        self.parts = linear_parts(model.swiglu, model.num_attention_heads // self.groups)
        self.dtype = adapters[next(filter(is_adapter_weight, adapters.shapes))].dtype

    def pairs(self, key: str) -> dict[str, tuple[Tensor, Tensor] | None]:
        """For each part of a linear's weight, A and B if it is adapted."""
        owner, _, linear = key.removesuffix(".weight").rpartition(".linear_")
        pairs: dict[str, tuple[Tensor, Tensor] | None] = {}
        for part in self.parts.get(linear, {}):
            name = f"{owner}.lora_{linear}.{part}"
            is_adapted = f"{name}_a" in self.adapters.shapes
            pairs[part] = (
                (self.adapters[f"{name}_a"], self.adapters[f"{name}_b"]) if is_adapted else None
            )
        return pairs

    def __getitem__(self, key: str) -> Tensor:
        weight = self.base[key]
        if not (pairs := {part: pair for part, pair in self.pairs(key).items() if pair}):
            return weight if key.endswith("expert_bias") else weight.to(self.dtype)
        linear = key.split(".linear_")[-1].removesuffix(".weight")
        shares = self.parts[linear]
        rows = {part: len(weight) * share // sum(shares.values()) for part, share in shares.items()}
        ups = {part: up.float() for part, (_, up) in pairs.items()}
        up = fused_rows(ups, rows, self.groups if linear == "qkv" else 1)
        update = up @ torch.cat([down for down, _ in pairs.values()]).float()
        return (weight.float() + self.alpha / self.rank * update).to(self.dtype)


def _modules(merged: Merged, link: Link) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each of transformers' modules in a link, with its A and B."""
    pairs = merged.pairs(link.key)
    if not any(pairs.values()):
        return
    if len(link.names) == len(pairs):
        for name, pair in zip(link.names, pairs.values(), strict=True):
            if pair:
                yield name.removesuffix(".weight"), *pair
        return
    # Fused there too. Each part then has ranks of its own in one wider adapter.
    adapted = {part: pair for part, pair in pairs.items() if pair}
    rows = dict(zip(pairs, link.module.rows, strict=True))
    up = fused_rows({part: pair[1] for part, pair in adapted.items()}, rows, 1)
    yield link.names[0].removesuffix(".weight"), torch.cat([a for a, _ in adapted.values()]), up


def write_peft_adapter(merged: Merged, model: Namespace, folder: Path, plan: list[Link]) -> str:
    tensors, ranks = {}, {}
    for link in (link for link in plan if link.key.endswith(".weight")):
        for name, down, up in _modules(merged, link):
            tensors[f"base_model.model.{name}.lora_A.weight"] = down.contiguous().clone()
            tensors[f"base_model.model.{name}.lora_B.weight"] = up.contiguous().clone()
            ranks[".".join(name.split(".")[-2:])] = len(down)
    wider = {name: rank for name, rank in ranks.items() if rank != merged.rank}
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": merged.rank,
        "lora_alpha": merged.alpha,
        "lora_dropout": model.lora_dropout,
        "target_modules": sorted(ranks),
        "rank_pattern": wider,
        "alpha_pattern": {name: merged.alpha * rank / merged.rank for name, rank in wider.items()},
        "fan_in_fan_out": any(link.transposed for link in plan),
        "bias": "none",
    }
    write_json(folder / peft.CONFIG, config)
    save_file(tensors, folder / peft.WEIGHTS, {"format": "pt"})
    return "PEFT adapter"
