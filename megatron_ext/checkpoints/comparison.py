"""A checkpoint, held against the flags of the run that will load it."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import Role
from megatron_ext.arguments.run_options import mtp_has_own_tables
from megatron_ext.checkpoints import architecture
from megatron_ext.checkpoints.checkpoint import Checkpoint

Differences = dict[str, tuple[Any, Any]]
"""By dest: the checkpoint's value, and the run's."""


def mismatches(command: Command, checkpoint: Checkpoint) -> Iterator[str]:
    if getattr(checkpoint.args, "use_legacy_models", False):
        yield (
            f"{checkpoint.folder} holds a legacy model, whose weights have other names. Convert it "
            "with the tools/checkpoint/convert.py of Megatron-LM 0.17 or before."
        )
    elif checkpoint.args is not None:
        yield from _other_model(command, checkpoint, checkpoint.args)


def _other_model(command: Command, checkpoint: Checkpoint, stored: Namespace) -> Iterator[str]:
    args = command.args
    shapes, meanings = _differences(command, stored)

    def listed(differences: Differences) -> str:
        return ", ".join(
            f"{name} ({command.flag(name)}) is {was} there and {now} here"
            for name, (was, now) in differences.items()
        )

    on_purpose = args.moe_use_upcycling or command.changed("dist_ckpt_strictness")
    if shapes and not on_purpose:
        yield (
            f"{checkpoint.folder} holds another model: {listed(shapes)}. "
            "--use-checkpoint-args takes the flags that you leave out from the checkpoint, "
            "and --dist-ckpt-strictness log_all loads what fits."
        )
    elif shapes or meanings:
        command.notices.append(
            f"this run differs from {checkpoint.folder}: {listed(shapes | meanings)}."
        )


def _differences(command: Command, stored: Namespace) -> tuple[Differences, Differences]:
    """Those in which weights the model has, and those in what it computes with them."""
    args = command.args
    theirs = _facts(stored)
    ours = _facts(args)
    # An older Megatron's checkpoint says nothing of the flags that it did not have.
    found = {
        dest: (theirs[dest], ours[dest])
        for dest in ours
        if dest in theirs and hasattr(stored, dest)
    }
    for feature in command.features:  # A run can add a feature's part to a model, but not drop it.
        theirs = feature.describe(stored)
        ours = feature.describe(Namespace(**vars(args) | feature.stored()))
        if feature.switch in theirs and not ours:  # That one difference says it all.
            theirs = {feature.switch: theirs[feature.switch]}
            ours = {feature.switch: getattr(args, feature.switch)}
        found |= {name: (was, ours.get(name)) for name, was in theirs.items()}

    roles = architecture.roles()
    roles |= {dest: facts.checkpoint for dest, facts in command.facts.items() if facts.checkpoint}
    if "learned_absolute" in found.get("position_embedding_type", ()):
        roles["position_embedding_type"] = Role.SHAPE
    depths = getattr(stored, "mtp_num_layers", None) or 0, args.mtp_num_layers or 0
    found["mtp_num_layers"] = depths
    if depths[0] < depths[1]:  # Depths can be dropped, but not made up.
        roles["mtp_num_layers"] = Role.SHAPE
    if all(depths):
        shared = "share_mtp_embedding_and_output_weight"
        found[shared] = not mtp_has_own_tables(stored), not mtp_has_own_tables(args)
        roles[shared] = Role.SHAPE

    def of(role: Role) -> Differences:
        changed = {name: (was, now) for name, (was, now) in found.items() if was != now}
        return {name: pair for name, pair in changed.items() if roles.get(name, Role.SHAPE) == role}

    return of(Role.SHAPE), of(Role.MEANING)


def _facts(args: Namespace) -> dict[str, Any]:
    model = architecture.normalized(args)
    # Other spellings of these two compute the same, but their weights are stored differently.
    model.position_embedding_type = getattr(args, "position_embedding_type", None)
    facts = architecture.facts(model)
    if "moe_layer_freq" in facts:
        facts["moe_layer_freq"] = getattr(args, "moe_layer_freq", None)
    if model.position_embedding_type == "learned_absolute":
        facts["max_position_embeddings"] = model.max_position_embeddings
    return facts
