"""`--lora-load`: the flags that a PEFT adapter's config stands for, and its weights."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from megatron_ext.arguments.command import Command
from megatron_ext.errors import UsageError
from megatron_ext.features.lora.adapters import TARGETS, adapters_of
from megatron_ext.files.text import read_text

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
# How a module's name ends in transformers, and the parts of our linears that it holds.
PARTS = {
    "self_attn.q_proj": ("q",),
    "self_attn.k_proj": ("k",),
    "self_attn.v_proj": ("v",),
    "self_attn.o_proj": ("o",),
    "mlp.gate_proj": ("gate",),
    "mlp.up_proj": ("fc1",),
    "mlp.down_proj": ("fc2",),
    "attn.c_attn": ("q", "k", "v"),
    "attn.c_proj": ("o",),
    "mlp.c_fc": ("fc1",),
    "mlp.c_proj": ("fc2",),
}
_UNSUPPORTED = """
    use_dora lora_bias modules_to_save layer_replication trainable_token_indices use_qalora
    alora_invocation_tokens target_parameters
"""
# These subtract a part of the adapter from the model, so they fit no unchanged base.
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq")


def place_of(name: str) -> tuple[int, tuple[str, ...]]:
    """The layer and the parts that one of an adapter's tensors belongs to."""
    words = name.split(".")
    is_matrix = words[-2:] in (["lora_A", "weight"], ["lora_B", "weight"]) and len(words) > 5
    if not (is_matrix and words[-5].isdecimal() and (parts := PARTS.get(".".join(words[-4:-2])))):
        raise UsageError(f"--lora-load: {name} has no counterpart here.")
    return int(words[-5]), parts


def apply_peft_config(command: Command) -> None:
    folder = Path(command.args.lora_load)
    if not (folder / CONFIG).exists():
        raise UsageError(f"--lora-load {folder} needs {CONFIG} and {WEIGHTS}.")
    try:
        config = json.loads(read_text(folder / CONFIG))
        with safe_open(folder / WEIGHTS, "np") as file:
            parts = {part for name in file.keys() for part in place_of(name)[1]}  # noqa: SIM118
        values = _values(config, folder)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        raise UsageError(f"--lora-load {folder} needs {CONFIG} and {WEIGHTS}: {error}") from error
    parts = {"fc1" if part == "gate" else part for part in parts}
    needed = [target for target in TARGETS if target in parts]
    if not (command.user_wrote("lora_targets") and parts <= set(command.args.lora_targets)):
        values["lora_targets"] = needed
    for dest, value in values.items():
        if command.user_wrote(dest) and getattr(command.args, dest) != value:
            raise UsageError(f"{command.spell(dest)}: the adapter in {folder} has {value}.")
        command.override(dest, value, CONFIG)


def _values(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    rank, alpha = int(config["r"]), float(config["lora_alpha"])
    unsupported = [key for key in _UNSUPPORTED.split() if config.get(key)]
    if config.get("peft_type") != "LORA":
        unsupported.append("peft_type")
    if str(config.get("init_lora_weights")).startswith(_CHANGE_THE_BASE):
        unsupported.append("init_lora_weights")
    ranks, alphas = config.get("rank_pattern") or {}, config.get("alpha_pattern") or {}
    for module in ranks | alphas:  # Export gives a fused linear more ranks, at the same scale.
        is_ours = module.endswith("c_attn") and not config.get("use_rslora")
        if not (is_ours and alphas.get(module, alpha) * rank == alpha * ranks.get(module, rank)):
            unsupported.append(f"a rank or alpha of its own for {module}")
    if unsupported:
        raise UsageError(f"--lora-load {folder} is not plain LoRA: {', '.join(unsupported)}.")
    scaling = math.sqrt(rank) if config.get("use_rslora") else 1
    return {"lora_rank": rank, "lora_alpha": alpha * scaling}


@torch.no_grad()
def load_peft_adapter(models: list[Any], folder: str, rank: int, layers: int) -> None:
    matrices = _read_matrices(folder, rank, layers)
    for model in models:
        for layer, adapter in adapters_of(model):
            for name, parameter in adapter.named_parameters():
                if (layer, name) not in matrices:
                    continue
                share = adapter.own_share(name, matrices[layer, name])
                if share.shape != parameter.shape:
                    raise UsageError(
                        f"--lora-load: {name} of layer {layer} does not fit this model."
                    )
                parameter.copy_(share)


def _read_matrices(folder: str, rank: int, layers: int) -> dict[tuple[int, str], Tensor]:
    """By layer, and by our adapters' names for them."""
    tensors = load_file(Path(folder, WEIGHTS))
    matrices = {}
    for name, down in tensors.items():
        if not name.endswith("lora_A.weight"):
            continue
        layer, parts = place_of(name)
        up = tensors.get(name.replace("_A.", "_B."))
        if up is None or layer >= layers or up.shape[-1] % rank:
            raise UsageError(f"--lora-load: {name} does not fit this model.")
        for part, rows in zip(parts, up.chunk(len(parts)), strict=True):
            ranks = _used_ranks(rows, rank)
            matrices[layer, f"{part}_a"] = down[ranks]
            matrices[layer, f"{part}_b"] = rows[:, ranks]
    return matrices


def _used_ranks(up: Tensor, rank: int) -> slice:
    """An export gives each part of a fused linear some of its ranks, and zeros for the others."""
    is_used = up.unflatten(1, (-1, rank)).any(dim=2).any(dim=0)
    blocks = is_used.nonzero()[:, 0].tolist() or [0]
    return slice(blocks[0] * rank, (blocks[-1] + 1) * rank)
