"""What has changed since a run's checkpoint: what is refused, and what gets a note."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megatron_ext.arguments.command import Command
from megatron_ext.checkpoints.checkpoint import Checkpoint
from megatron_ext.checkpoints.parameter_order import other_order
from megatron_ext.rules.upstream import Configs

Settings = dict[tuple[str, str], str]
"""By section and field of the run config: the words for a setting."""

# Megatron's scheduler stores these, and insists on a flag that says whose are to count.
_GUARDED: Settings = {
    ("optimizer", "lr"): "--lr",
    ("optimizer", "min_lr"): "--min-lr",
    ("scheduler", "lr_decay_style"): "--lr-decay-style",
    ("scheduler", "lr_warmup_steps"): "the warm-up, in samples,",
    ("scheduler", "lr_decay_steps"): "the length of the decay, in samples,",
    ("scheduler", "wd_incr_steps"): "the run's length (--train-iters x batch size), in samples,",
    ("scheduler", "start_weight_decay"): "the initial weight decay",
    ("scheduler", "end_weight_decay"): "the final weight decay",
    ("scheduler", "weight_decay_incr_style"): "--weight-decay-incr-style",
    ("optimizer", "decoupled_lr"): "--decoupled-lr",
    ("optimizer", "decoupled_min_lr"): "--decoupled-min-lr",
}
_UNGUARDED: Settings = {
    ("scheduler", "lr_warmup_init"): "--lr-warmup-init",
    ("scheduler", "wsd_decay_steps"): "the length of WSD's decay, in samples,",
    ("scheduler", "lr_wsd_decay_style"): "--lr-wsd-decay-style",
}
SCHEDULE = _GUARDED | _UNGUARDED

_DATA = "seed seq_length split data_path train_data_path dataloader_type"
_LAYOUT = "world_size tensor_model_parallel_size pipeline_model_parallel_size"
_UPDATE = "adam_beta1 adam_beta2 adam_eps sgd_momentum muon_momentum"
# With each of these, some weights have a group of their own in the optimizer.
_GROUPS = "decoupled_lr decoupled_min_lr use_mup apply_wd_to_qk_layernorm"


@dataclass
class Changes:
    command: Command
    configs: Configs
    checkpoint: Checkpoint

    @property
    def args(self) -> Namespace:
        return self.command.args

    def stored(self, section: str, field: str, default: Any = None) -> Any:
        return self.checkpoint.run_config.get(section, {}).get(field, default)

    def of_settings(self, settings: Settings) -> str:
        listed = []
        for (section, field), name in settings.items():
            now = getattr(getattr(self.configs.final, section), field)
            if (was := self.stored(section, field, now)) != now:
                listed.append(f"{name} was {was} and is {now}")
        return "; ".join(listed)

    def of_flags(self, dests: str) -> str:
        stored, args = self.checkpoint.args, self.args
        return ", ".join(
            f"{self.command.flag(dest)} was {getattr(stored, dest)} and is {getattr(args, dest)}"
            for dest in dests.split()
            if hasattr(stored, dest) and getattr(stored, dest) != getattr(args, dest)
        )

    def notes(self) -> Iterator[str]:
        args = self.args
        if listed := self.of_flags(_DATA):
            yield f"the data will not go on where it stopped: {listed}."
        if listed := self.of_flags("global_batch_size"):
            yield f"the steps change their size: {listed}."
        if args.hidden_dropout or args.attention_dropout:
            if args.no_load_rng:
                yield "dropout's random state is not loaded, and starts from the seed."
            elif (listed := self.of_flags(_LAYOUT)) and not args.use_megatron_fsdp:
                yield f"dropout's random state cannot be kept, and starts from the seed: {listed}."
        for dest in ("no_load_optim", "no_load_rng", "finetune"):
            if self.command.given(dest) and args.auto_resume and not getattr(args, dest):
                yield f"under --auto-resume, {self.command.flag(dest)} is for the first start only."
        if self.configs.config.checkpoint.load_optim:
            yield from self._notes_on_the_optimizer()
        else:
            yield (
                "the optimizer's state is not loaded. Its moments start at zero, and the learning "
                "rate's schedule starts again, warm-up included. The step and the data go on."
            )

    def _notes_on_the_optimizer(self) -> Iterator[str]:
        args = self.args
        if listed := self.of_flags(_UPDATE):
            yield f"the optimizer keeps its moments, and takes the new settings: {listed}."
        if args.use_checkpoint_opt_param_scheduler:
            if listed := self.of_settings(SCHEDULE):
                yield f"the checkpoint's schedule goes on, whatever the flags say: {listed}."
        elif listed := self.of_settings(
            SCHEDULE if args.override_opt_param_scheduler else _UNGUARDED
        ):
            yield f"the new schedule takes over, at the samples consumed so far: {listed}."

    def problems(self) -> Iterator[str]:
        args, folder = self.args, self.checkpoint.folder
        if not self.configs.config.checkpoint.load_optim:
            return
        has_optimizer = self.stored("checkpoint", "save_optim")
        unloadable = []  # Each of these recommends --no-load-optim.
        if not args.skip_train:
            if has_optimizer is False:
                unloadable.append(
                    f"{folder} has no optimizer state. Pass --no-load-optim or --finetune."
                )
            unloadable += other_order(args, self.configs.config, self.checkpoint)
        if has_optimizer:
            yield from self._other_schedule()
            unloadable += self._other_optimizer()
            unloadable += self._other_layout()
        for problem in unloadable:
            if args.auto_resume and args.load == args.save:
                problem += f" --auto-resume overrides that flag: use --load {args.save} this once."
            yield problem

    def _other_schedule(self) -> Iterator[str]:
        args = self.args
        is_decided = args.override_opt_param_scheduler or args.use_checkpoint_opt_param_scheduler
        if not (is_decided or args.skip_train) and (listed := self.of_settings(_GUARDED)):
            yield (
                f"the schedule differs from {self.checkpoint.folder}'s: {listed}. Pass "
                "--override-opt-param-scheduler to go on with the new one, or "
                "--use-checkpoint-opt-param-scheduler to keep the old."
            )

    def _other_optimizer(self) -> Iterator[str]:
        args, stored, folder = self.args, self.checkpoint.args, self.checkpoint.folder
        kind = self.stored("optimizer", "optimizer", args.optimizer)
        if kind != args.optimizer:
            yield f"{folder} was saved with --optimizer {kind}. Pass --no-load-optim."
        elif kind == "sgd" and args.use_distributed_optimizer:
            yield (
                "megatron-core 0.21 cannot load SGD's state into the distributed optimizer. Resume "
                "with --load and --no-load-optim."
            )
        is_sharded = self.configs.final.optimizer.use_distributed_optimizer
        was_sharded = self.stored("optimizer", "use_distributed_optimizer", is_sharded)
        differences = {"--use-distributed-optimizer": (was_sharded, is_sharded)}
        for dest in _GROUPS.split():
            was, now = getattr(stored, dest, getattr(args, dest)), getattr(args, dest)
            differences[self.command.flag(dest)] = _is_set(was), _is_set(now)
        if stored and hasattr(stored, "bf16") and not args.skip_train:
            # Only in half precision does the optimizer have its own copy of the weights.
            differences["--bf16 or --fp16"] = stored.bf16 or stored.fp16, args.bf16 or args.fp16
        for flag, (was, now) in differences.items():
            if was != now:
                yield (
                    f"{folder} was saved with{'' if was else 'out'} {flag}. Do the same, or start "
                    "afresh with --no-load-optim."
                )

    def _other_layout(self) -> Iterator[str]:
        args, folder = self.args, self.checkpoint.folder
        sizes = ["tensor_model_parallel_size", "pipeline_model_parallel_size"]
        if args.num_experts:
            sizes += ["expert_model_parallel_size", "expert_tensor_parallel_size"]
        now = {name: getattr(args, name) for name in sizes}
        stored = self.stored("model", "transformer", {})
        was = {name: stored.get(name, size) for name, size in now.items()}
        moved = [
            f"{self.command.flag(name)} {was[name]}" for name in sizes if was[name] != now[name]
        ]
        if not moved or args.ckpt_format != "torch_dist":
            return
        is_reshardable = self.stored("checkpoint", "dist_ckpt_optim_fully_reshardable")
        if args.num_experts and _has_expert_optimizer(was) != _has_expert_optimizer(now):
            yield (
                f"{folder}'s optimizer state fits only {' '.join(moved)}: experts have an "
                "optimizer of their own in just one of the two layouts. Pass --no-load-optim."
            )
        elif self.stored("optimizer", "use_distributed_optimizer") and not is_reshardable:
            yield (
                f"{folder}'s optimizer state fits only {moved[0]}. Pass --no-load-optim, or first "
                "save once in that layout with --dist-ckpt-optim-fully-reshardable."
            )


def _is_set(value: Any) -> bool:
    return value is not None and value is not False


def _has_expert_optimizer(sizes: dict[str, int]) -> bool:
    is_split_alike = sizes["expert_tensor_parallel_size"] == sizes["tensor_model_parallel_size"]
    return sizes["expert_model_parallel_size"] > 1 or not is_split_alike
