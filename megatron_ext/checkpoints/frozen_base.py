"""Checkpoints of adapters or of a prompt encoder, which name the frozen model that they go on."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from megatron_ext.checkpoints import folders
from megatron_ext.checkpoints.other_kernels import forgiving_extra_state
from megatron_ext.data.corpus import index_fingerprint
from megatron_ext.errors import UsageError
from megatron_ext.features.lora import peft as peft_config
from megatron_ext.features.lora.adapters import adapters_of
from megatron_ext.models.freezing import is_add_on

BASE_VERSION = 1


def has_add_ons(args: Namespace | None) -> bool:
    return bool(getattr(args, "lora_rank", None) or getattr(args, "prompt_tuning", None))


def has_frozen_base(args: Namespace) -> bool:
    prompt = getattr(args, "prompt_tuning", None)
    return bool(args.lora_rank or (prompt and not prompt["trains_model"]))


def _fingerprint(step: Path) -> str:
    shards = sorted(step.glob("*.distcp"))
    return "".join(index_fingerprint(path)[:16] for path in shards[:1] + shards[-1:])


def base_record(step: Path) -> dict[str, Any]:
    """What is stored in a checkpoint's arguments, as `frozen_base`."""
    return {"version": BASE_VERSION, "path": str(step.resolve()), "fingerprint": _fingerprint(step)}


def find_base(stored: Namespace | None, moved_to: str | None) -> Path | None:
    """The step's folder that a checkpoint names, if it holds only add-ons."""
    if not (record := getattr(stored, "frozen_base", None)):
        return None
    if record["version"] > BASE_VERSION:
        raise UsageError("the checkpoint was written by a newer megatron_ext. Upgrade to read it.")
    step = Path(record["path"])
    if moved_to:
        step = Path(moved_to) if Path(moved_to).name == step.name else Path(moved_to, step.name)
    if not step.is_dir():
        raise UsageError(
            f"the checkpoint holds only what was trained on top of {step}, which is not there. "
            "--base-checkpoint says where it is now."
        )
    if reason := folders.flaw(step) or (
        _fingerprint(step) != record["fingerprint"] and "it differs"
    ):
        raise UsageError(f"{step} is not the model that the checkpoint was trained on: {reason}.")
    return step


def keeping(add_ons: bool) -> dict[str, Any]:
    """The options with which upstream loads either the add-ons alone or all but them."""

    def drop_others(shards: dict[str, Any]) -> None:
        for name in [name for name in shards if is_add_on(name) != add_ons]:
            del shards[name]

    return {"model_sharded_state_dict_modifier": drop_others, "strict": False}


def load_base(load: Callable[..., Any], chunks: Any, step: Path) -> None:
    number = None if step.name == "release" else int(step.name.removeprefix("iter_"))
    place = {"load_dir": str(step.parent), "ckpt_step": number, "pretrained_checkpoint": None}
    options = forgiving_extra_state(step, keeping(False))
    load(chunks, None, None, finetune=True, restore_training_state=False, **place, **options)


@torch.no_grad()
def load_peft_adapter(models: list[Any], folder: str, rank: int, layers: int) -> None:
    tensors = load_file(Path(folder, peft_config.WEIGHTS))
    matrices = {}
    for name in (name for name in tensors if name.endswith("lora_A.weight")):
        (layer, parts), up = peft_config.place_of(name), tensors.get(name.replace("_A.", "_B."))
        if up is None or layer >= layers or up.shape[-1] % rank:
            raise UsageError(f"--lora-load: {name} does not fit this model.")
        for part, rows in zip(parts, up.chunk(len(parts)), strict=True):
            # An export gives each part of a fused linear some of its ranks.
            used = rows.unflatten(1, (-1, rank)).any(dim=2).any(dim=0).nonzero()[:, 0].tolist() or [
                0
            ]
            ranks = slice(used[0] * rank, (used[-1] + 1) * rank)
            matrices[layer, f"{part}_a"] = tensors[name][ranks]
            matrices[layer, f"{part}_b"] = rows[:, ranks]
    for layer, adapter in (each for model in models for each in adapters_of(model)):
        for name, parameter in adapter.named_parameters():
            if (whole := matrices.get((layer, name))) is None:
                continue
            if (share := adapter.own_share(name, whole)).shape != parameter.shape:
                raise UsageError(f"--lora-load: {name} of layer {layer} does not fit this model.")
            parameter.copy_(share)
