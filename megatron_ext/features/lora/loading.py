"""`--lora-load`: the flags that a PEFT adapter stands for, whether it fits, and its weights."""

import re
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch

from megatron_ext.arguments.command import Command
from megatron_ext.checkpoints.architecture import normalized
from megatron_ext.convert.modules import modules
from megatron_ext.errors import UsageError
from megatron_ext.features.lora.adapters import Adapter
from megatron_ext.features.lora.peft_adapter import PeftAdapter
from megatron_ext.features.lora.peft_config import CONFIG
from megatron_ext.features.lora.targets import (
    TABLES,
    TARGETS,
    Place,
    has_unusual_experts,
    linear_parts,
)
from megatron_ext.rules.variants import has_gated_mlp

_LINEAR = re.compile(r"decoder\.layers\.(\d+)\.\w+\.(?:(.+)\.)?linear_(\w+)")


def set_flags(command: Command, adapter: PeftAdapter) -> None:
    args, config = command.args, adapter.config
    values: dict[str, Any] = {"lora_rank": config.rank, "lora_alpha": config.alpha}
    targets = {target for place in adapter.pairs for target in place.targets}
    tables = set(adapter.tables)
    if tables and not args.untie_embeddings_and_output_weights:
        tables = set(TABLES)
    # The user may ask for more than the adapter has.
    for dest, needed, order in (
        ("lora_targets", targets, TARGETS),
        ("lora_modules_to_save", tables, TABLES),
    ):
        if needed and not (command.user_wrote(dest) and needed <= set(getattr(args, dest) or ())):
            values[dest] = [each for each in order if each in needed]
    if "lora_modules_to_save" in values and not config.listed("modules_to_save"):
        raise UsageError(
            f"--lora-load {adapter.folder} replaces {' and '.join(adapter.table_modules)} without "
            "modules_to_save, and a frozen weight cannot be replaced here. To train it, add "
            f"--lora-modules-to-save {' '.join(values['lora_modules_to_save'])}."
        )
    for dest, value in values.items():
        if command.user_wrote(dest) and getattr(args, dest) != value:
            raise UsageError(f"{command.spell(dest)}: the adapter in {adapter.folder} has {value}.")
        command.override(dest, value, CONFIG)


def _shapes(args: Namespace) -> dict[Place, tuple[int, int | None]]:
    """The rows and columns of each part that gets an adapter in this run."""
    model = normalized(args)
    parts = linear_parts(has_gated_mlp(model), 1)
    shapes = {}
    for module in modules(model, 1):
        if linear := _LINEAR.fullmatch(module.name):
            for part, rows in zip(parts[linear[3]], module.rows, strict=True):
                place = Place(int(linear[1]), linear[2] or "", part)
                if place.targets <= set(args.lora_targets):
                    shapes[place] = rows, module.columns
    return shapes


def _rank_at(place: Place, args: Namespace) -> int:
    is_doubled = place.is_routed and place.part != "fc2" and has_gated_mlp(args)
    return args.lora_rank * (2 if is_doubled else 1)


def misfits(adapter: PeftAdapter, args: Namespace) -> Iterator[str]:
    subject = f"--lora-load {adapter.folder}:"
    shapes = _shapes(args)
    for place, pair in adapter.pairs.items():
        if place.is_routed and has_unusual_experts(args):
            yield f"{subject} adapters on this family's experts cannot be loaded."
            break
        if shapes.get(place) != (len(pair.up), pair.down.shape[1]):
            yield f"{subject} {pair.module} does not fit this model."
            break
        if len(pair.down) > _rank_at(place, args):
            yield (
                f"{subject} rank_pattern gives {pair.module} a rank of {len(pair.down)}, and it "
                f"can have {_rank_at(place, args)} here."
            )
            break
    if adapter.tables and not args.untie_embeddings_and_output_weights:
        first, *others = adapter.tables.values()
        is_alone = not (others or adapter.config.values.get("ensure_weight_tying"))
        if is_alone or not all(first.equal(other) for other in others):
            yield (
                f"{subject} modules_to_save without ensure_weight_tying has given it an embedding "
                "and a head that differ, and this model has one weight for both."
            )


def notices(adapter: PeftAdapter, args: Namespace) -> Iterator[str]:
    """How this run differs from one in PEFT that goes on from the adapter."""
    config, pairs = adapter.config, adapter.pairs
    yield from config.notices(getattr(args, "hf_source", None))
    if unmatched := list(adapter.unmatched_targets()):
        yield f"it has no weights for {', '.join(unmatched)}."
    if new := [place for place in _shapes(args) if place not in pairs]:
        keys = ("layers_to_transform", "layers_pattern", "exclude_modules")
        reason = ", ".join(["target_modules", *filter(config.listed, keys)])
        yield (
            f"it leaves out {len(new)} of this run's adapters ({reason}), such as {new[0].part} of "
            f"layer {new[0].layer}. They start without effect, and are trained too."
        )
    if narrow := [place for place in pairs if len(pairs[place].down) < _rank_at(place, args)]:
        pair = pairs[narrow[0]]
        yield (
            f"some of its adapters have a lower rank than this run's, such as {pair.module} with "
            f"{len(pair.down)} of {_rank_at(narrow[0], args)} (rank_pattern, target_parameters). "
            "The other ranks start without effect, and are trained too."
        )
    fused = {pair.module for pair in pairs.values() if pair.module.endswith("c_attn")}
    if any(config.rank_of(module) == config.rank for module in fused):
        yield "c_attn becomes three adapters, for q, k and v, which are trained apart."
    is_tied = not args.untie_embeddings_and_output_weights
    if adapter.tables and is_tied and not config.values.get("ensure_weight_tying"):
        yield "ensure_weight_tying is off, but the embedding and head stay one weight here."


@torch.no_grad()
def load_matrices(models: list[Any], peft: PeftAdapter) -> None:
    for model in models:
        for adapter in (each for each in model.modules() if isinstance(each, Adapter)):
            for part, place in adapter.places.items():
                if pair := peft.pairs.get(place):
                    rank = len(pair.down)
                    adapter.down_of(part)[:rank] = adapter.own_share("a", pair.down)
                    up = _in_our_order(pair.up, part, model.config)
                    adapter.get_parameter(f"{part}_b")[:, :rank] = adapter.own_share("b", up)


def _in_our_order(up: torch.Tensor, part: str, config: Any) -> torch.Tensor:
    """In gated attention each head's gate follows it there, and each group's gates here."""
    if part != "q" or not config.attention_output_gate:
        return up
    by_head = up.unflatten(0, (config.num_query_groups, -1, 2, config.kv_channels))
    return by_head.transpose(1, 2).flatten(end_dim=3)


@torch.no_grad()
def load_tables(models: list[Any], peft: PeftAdapter) -> None:
    """Rows beyond the adapter's are padding, or further tokens, and keep their values."""
    for model in models:
        parameters = dict(model.named_parameters())
        for name, key in TABLES.items():
            table = peft.tables.get(name)
            if model.share_embeddings_and_output_weights:
                table = next(iter(peft.tables.values()))
            if table is None or key not in parameters:
                continue
            weight = parameters[key]
            if len(table) > model.vocab_size or table.shape[1:] != weight.shape[1:]:
                raise UsageError(
                    f"--lora-load {peft.folder}: its {name} is {list(table.shape)}, and this "
                    f"model's is {[model.vocab_size, *weight.shape[1:]]}. --padded-vocab-size "
                    "adds rows."
                )
            share = table[model.tp_group.rank() * len(weight) :][: len(weight)]
            weight[: len(share)] = share
