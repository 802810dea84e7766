"""A LoRA checkpoint as a PEFT adapter, for transformers 5."""

import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from megatron_ext.convert.hf_files import write_json
from megatron_ext.convert.origin import Origin
from megatron_ext.convert.tensor_map import HEAD, Link
from megatron_ext.errors import UsageError, print_notices
from megatron_ext.features.lora.adapters import fused_rows
from megatron_ext.features.lora.export import Merged
from megatron_ext.features.lora.peft_adapter import PREFIX, WEIGHTS
from megatron_ext.features.lora.peft_config import CONFIG
from megatron_ext.features.lora.targets import has_unusual_experts

_OF_EXPERT = re.compile(r"(.+)\.\w+\.experts\.\d+\.\w+\.weight")
# transformers stacks the experts in two parameters. PEFT wraps their module once for each.
_STACKED = {"fc1": ("gate_up_proj", "experts.base_layer"), "fc2": ("down_proj", "experts")}

Matrices = tuple[Tensor, Tensor]


def write_peft_adapter(
    merged: Merged, model: Namespace, base: Path, folder: Path, plan: list[Link]
) -> str:
    if "experts" in model.lora_targets and has_unusual_experts(model):
        raise UsageError(
            "--adapter cannot write this family's experts. Leave it out, to merge them."
        )
    weights = [link for link in plan if link.key.endswith(".weight")]
    matrices, ranks = {}, {}
    for link in weights:
        if not _OF_EXPERT.fullmatch(link.names[0]):
            for name, down, up in _modules(merged, link):
                if model.attention_output_gate and name.endswith(".q_proj"):
                    # Here a group's gates follow its queries, and there each head's.
                    by_group = up.unflatten(0, (model.num_query_groups, 2, -1, model.kv_channels))
                    up = by_group.transpose(1, 2).flatten(end_dim=3)
                matrices[name] = down, up
                ranks[".".join(name.split(".")[-2:])] = len(down)
    target_modules = sorted(ranks)
    for (layer, linear), (down, up) in _stacked_experts(merged, weights).items():
        parameter, wrapper = _STACKED[linear]
        matrices[f"{layer}.mlp.{wrapper}"] = down, up
        ranks[f"mlp.experts.{parameter}"] = len(down) // model.num_experts
    target_parameters = sorted(ranks.keys() - set(target_modules))
    tables = _tables(merged, model, plan)

    source, notices = _source(model, base, plan)
    dropout = model.lora_dropout
    if dropout and target_parameters:
        notices.append(
            f"lora_dropout is written as 0, not {dropout}: PEFT refuses dropout on experts. "
            "That matters only to further training."
        )
        dropout = 0.0
    wider = {name: rank for name, rank in ranks.items() if rank != merged.rank}
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source,
        "r": merged.rank,
        "lora_alpha": merged.alpha,
        "lora_dropout": dropout,
        "target_modules": target_modules,
        "rank_pattern": wider,
        "alpha_pattern": {name: merged.alpha * rank / merged.rank for name, rank in wider.items()},
        "fan_in_fan_out": any(link.transposed for link in plan),
        "bias": "none",
    }
    # Only where they are needed, since an older PEFT does not know them.
    if target_parameters:
        config["target_parameters"] = target_parameters
    if tables:
        config["modules_to_save"] = [name.split(".")[-2] for name in tables]
        config["ensure_weight_tying"] = not model.untie_embeddings_and_output_weights

    tensors = dict(tables)
    for name, (down, up) in matrices.items():
        tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    write_json(folder / CONFIG, config)
    stored = {PREFIX + name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(stored, folder / WEIGHTS, {"format": "pt"})
    print_notices(notices)
    return "PEFT adapter"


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


def _stacked_experts(merged: Merged, plan: list[Link]) -> dict[tuple[str, str], Matrices]:
    """By the layer's name in transformers, and the linear's here."""
    downs, ups = defaultdict(list), defaultdict(list)
    for link in plan:
        expert = _OF_EXPERT.fullmatch(link.names[0])
        if expert and (pairs := [pair for pair in merged.pairs(link.key).values() if pair]):
            key = expert[1], link.module.name.rpartition("linear_")[2]
            downs[key].append(pairs[0][0])
            ups[key].append(torch.cat([up for _, up in pairs]))
    # PEFT stacks A expert by expert, and B rank by rank.
    return {key: (torch.cat(downs[key]), torch.stack(ups[key], dim=2).flatten(1)) for key in downs}


def _tables(merged: Merged, model: Namespace, plan: list[Link]) -> dict[str, Tensor]:
    tables: dict[str, Tensor] = {}
    for link in plan:
        if link.key in merged.tables:
            tables |= link.split(merged[link.key])
    if tables and not model.untie_embeddings_and_output_weights:
        (tables[HEAD],) = tables.values()
    return tables


def _source(model: Namespace, base: Path, plan: list[Link]) -> tuple[str | None, list[str]]:
    """The name of the model that the adapter goes on, and notes on it."""
    source = getattr(model, "hf_source", None)
    # The name travels on through fine-tuning. Only an import is still that model.
    if not source or base.name != "release":
        reason = f"was trained further from {source}" if source else "has no known source"
        return None, [
            f"base_model_name_or_path is left empty, because the base {base} {reason}. "
            "AutoPeftModelForCausalLM needs it: export the base, and put that folder there."
        ]
    rows = plan[0].shape[0]
    theirs = Origin.of(model).config.get("vocab_size", rows)
    if rows != theirs:
        return source, [
            f"this model has {rows} tokens, and {source} has {theirs}. Call "
            f"resize_token_embeddings({rows}) on that before loading the adapter."
        ]
    return source, []
