"""`--lora-load`: the flags that a PEFT adapter's config stands for."""

import json
import math
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.tuning_options import LORA_TARGETS
from megatron_ext.errors import UsageError
from megatron_ext.files.text import read_text

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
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
    needed = [target for target in LORA_TARGETS if target in parts]
    if not (command.has_say("lora_targets") and parts <= set(command.args.lora_targets)):
        values["lora_targets"] = needed
    for dest, value in values.items():
        if command.has_say(dest) and getattr(command.args, dest) != value:
            raise UsageError(f"{command.spell(dest)}: the adapter in {folder} has {value}.")
        command.choose(dest, value, CONFIG)


def _values(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    rank, alpha = int(config["r"]), float(config["lora_alpha"])
    unsupported = [key for key in _UNSUPPORTED.split() if config.get(key)]
    unsupported += ["peft_type"] * (config.get("peft_type") != "LORA")
    is_shifted = str(config.get("init_lora_weights")).startswith(_CHANGE_THE_BASE)
    unsupported += ["init_lora_weights"] * is_shifted
    ranks, alphas = config.get("rank_pattern") or {}, config.get("alpha_pattern") or {}
    for module in ranks | alphas:  # Export gives a fused linear more ranks, at the same scale.
        is_ours = module.endswith("c_attn") and not config.get("use_rslora")
        if not (is_ours and alphas.get(module, alpha) * rank == alpha * ranks.get(module, rank)):
            unsupported.append(f"a rank or alpha of its own for {module}")
    if unsupported:
        raise UsageError(f"--lora-load {folder} is not plain LoRA: {', '.join(unsupported)}.")
    scaling = math.sqrt(rank) if config.get("use_rslora") else 1
    return {"lora_rank": rank, "lora_alpha": alpha * scaling}
