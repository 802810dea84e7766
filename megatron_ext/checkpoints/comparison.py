"""A checkpoint, held against the flags of the run that will load it."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from megatron.training.config import PretrainConfigContainer

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import Role
from megatron_ext.arguments.run_options import mtp_has_own_tables
from megatron_ext.checkpoints import architecture
from megatron_ext.checkpoints.checkpoint import Checkpoint
from megatron_ext.checkpoints.parameter_order import other_order
from megatron_ext.rules.upstream import Configs

# What the scheduler refuses to change, where the run config has it, and the flags behind it.
_SCHEDULE = {
    ("optimizer", "lr"): "--lr",
    ("optimizer", "min_lr"): "--min-lr",
    ("scheduler", "lr_decay_style"): "--lr-decay-style",
    ("scheduler", "lr_warmup_steps"): "the warm-up, in samples,",
    ("scheduler", "lr_decay_steps"): "the length of the decay, in samples,",
    ("scheduler", "wd_incr_steps"): "the run's length (--train-iters x batch size), in samples,",
    ("scheduler", "start_weight_decay"): "the initial weight decay",
    ("scheduler", "end_weight_decay"): "the final weight decay",
}


Differences = dict[str, tuple[Any, Any]]
"""By dest: the checkpoint's value, and the run's."""


def mismatches(command: Command, configs: Configs, checkpoint: Checkpoint) -> Iterator[str]:
    args = command.args
    if getattr(checkpoint.args, "use_legacy_models", False):
        yield (
            f"{checkpoint.folder} holds a legacy model, whose weights have other names. Convert it "
            "with the tools/checkpoint/convert.py of Megatron-LM 0.17 or before."
        )
    elif checkpoint.args is not None:
        yield from _other_model(command, checkpoint, checkpoint.args)
    if checkpoint.weights_only:
        return
    if checkpoint.args and not args.skip_train:
        command.notices += _inexact_resume(command, checkpoint.args)
    if not configs.config.checkpoint.load_optim:
        return

    has_optimizer = checkpoint.run_config.get("checkpoint", {}).get("save_optim")
    unloadable = []  # Each of these recommends --no-load-optim.
    if not args.skip_train:
        if has_optimizer is False:
            unloadable.append(
                f"{checkpoint.folder} has no optimizer state. Pass --no-load-optim or --finetune."
            )
        unloadable += other_order(args, configs.config, checkpoint)
    if has_optimizer:
        yield from _other_schedule(args, configs.final, checkpoint)
        unloadable += _other_optimizer(command, configs.final, checkpoint)
    for problem in unloadable:
        if args.auto_resume and args.load == args.save:
            problem += f" --auto-resume overrides that flag: use --load {args.save} this once."
        yield problem


def _inexact_resume(command: Command, stored: Namespace) -> Iterator[str]:
    args = command.args

    def changes(dests: str) -> str:
        return ", ".join(
            f"{command.flag(dest)} was {getattr(stored, dest)} and is {getattr(args, dest)}"
            for dest in dests.split()
            if hasattr(stored, dest) and getattr(stored, dest) != getattr(args, dest)
        )

    if listed := changes("seed seq_length split data_path train_data_path dataloader_type"):
        yield f"the data will not go on where it stopped: {listed}."
    if listed := changes("global_batch_size"):
        yield f"the steps change their size: {listed}."
    layout = changes("world_size tensor_model_parallel_size pipeline_model_parallel_size")
    if layout and (args.hidden_dropout or args.attention_dropout):
        yield f"dropout's random state cannot be kept, and starts from the seed: {layout}."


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


def _other_schedule(
    args: Namespace, config: PretrainConfigContainer, checkpoint: Checkpoint
) -> Iterator[str]:
    is_decided = args.override_opt_param_scheduler or args.use_checkpoint_opt_param_scheduler
    if is_decided or args.skip_train:
        return
    changes = []
    for (section, field), name in _SCHEDULE.items():
        now = getattr(getattr(config, section), field)
        was = checkpoint.run_config.get(section, {}).get(field, now)
        if was != now:
            changes.append(f"{name} was {was} and is {now}")
    if changes:
        yield (
            f"the schedule differs from {checkpoint.folder}'s: {'; '.join(changes)}. Pass "
            "--override-opt-param-scheduler to go on with the new one, or "
            "--use-checkpoint-opt-param-scheduler to keep the old."
        )


def _other_optimizer(
    command: Command, config: PretrainConfigContainer, checkpoint: Checkpoint
) -> Iterator[str]:
    args = command.args
    stored = checkpoint.run_config
    kind = stored.get("optimizer", {}).get("optimizer", args.optimizer)
    if kind != args.optimizer:
        yield f"{checkpoint.folder} was saved with --optimizer {kind}. Pass --no-load-optim."
    elif kind == "sgd" and args.use_distributed_optimizer:
        yield (
            "megatron-core 0.21 cannot load SGD's state into the distributed optimizer. Resume "
            "with --load and --no-load-optim."
        )
    was_sharded = stored.get("optimizer", {}).get("use_distributed_optimizer")
    if was_sharded is not None and was_sharded != config.optimizer.use_distributed_optimizer:
        yield (
            f"{checkpoint.folder} was saved with{'' if was_sharded else 'out'} "
            "--use-distributed-optimizer. Do the same, or start afresh with --no-load-optim."
        )
    model = stored.get("model", {}).get("transformer", {})
    sizes = ["tensor_model_parallel_size", "pipeline_model_parallel_size"]
    if args.num_experts:
        sizes += ["expert_model_parallel_size", "expert_tensor_parallel_size"]
    moved = [name for name in sizes if model.get(name, getattr(args, name)) != getattr(args, name)]
    reshardable = stored["checkpoint"].get("dist_ckpt_optim_fully_reshardable")
    if moved and was_sharded and not reshardable and args.ckpt_format == "torch_dist":
        yield (
            f"{checkpoint.folder}'s optimizer state fits only {command.flag(moved[0])} "
            f"{model[moved[0]]}. Pass --no-load-optim, or first save once in that layout with "
            "--dist-ckpt-optim-fully-reshardable."
        )
