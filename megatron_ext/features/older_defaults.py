"""Defaults that changed under an unchanged command line, and `--megatron-version`."""

import re
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.legacy.flags import Release
from megatron_ext.arguments.settings import OLD_DEFAULT
from megatron_ext.feature import Feature

FIRST = (0, 10)
CURRENT = (0, 21)


@dataclass(frozen=True)
class Change:
    dest: str
    changed_in: Release
    old: Any
    """A value, or a function of the arguments."""
    affects: Callable[[Namespace], object]
    since: Release = (0, 0)

    def old_value(self, args: Namespace) -> Any:
        return self.old(args) if callable(self.old) else self.old


def _stretches_latent_rope(args: Namespace) -> bool:
    return args.multi_latent_attention and args.rotary_scaling_factor > 1


CHANGES = [
    Change("moe_grouped_gemm", (0, 21), False, lambda args: args.num_experts),
    Change("moe_token_dispatcher_type", (0, 21), "allgather", lambda args: args.num_experts),
    Change(
        "muon_tp_mode",
        (0, 21),
        "blockwise",
        lambda args: "muon" in args.optimizer and args.tensor_model_parallel_size > 1,
        since=(0, 16),
    ),
    Change(
        "data_parallel_sharding_strategy",
        (0, 18),
        "no_shard",
        lambda args: args.use_megatron_fsdp,
        since=(0, 12),
    ),
    Change("profile_ranks", (0, 17), lambda _: [0], lambda args: args.profile),
    Change("eval_interval", (0, 16), 1000, lambda args: args.eval_iters),
    Change(
        "dist_ckpt_optim_fully_reshardable",
        (0, 15),
        lambda args: not args.use_megatron_fsdp,
        lambda args: args.use_distributed_optimizer and args.save,
    ),
    # The softmax scale followed --mscale, and now follows this.
    Change("mscale_all_dim", (0, 14), lambda args: args.mscale, _stretches_latent_rope),
    Change(
        "original_max_position_embeddings",
        (0, 12),
        lambda args: args.max_position_embeddings if args.multi_latent_attention else 4096,
        _stretches_latent_rope,
    ),
]
# Until then, NullTokenizer added one token to --vocab-size, for the end of a document.
_NULL_TOKENIZER_SHRANK = (0, 18)


class OlderDefaults(Feature):
    name = "older defaults"

    def is_on(self) -> bool:
        return False  # All its work is done while parsing.

    def set_defaults(self) -> None:
        """Restore a release's defaults if asked. If not, warn of those that an old script meets."""
        command = self.command
        if command.given("rampup_batch_size") and self.args.rampup_batch_size:
            command.date((0, 17), "--rampup-batch-size")
        if not (command.dated_by or command.given("megatron_version")):
            return
        command.restore_removed()
        if self.args.megatron_version is not None:
            if release := _parse_release(command):
                _restore(command, release)
        elif command.dated_by:
            _note_differences(command, *command.dated_by)


def _note_differences(command: Command, release: Release, flag: str) -> None:
    major, minor = release
    if differences := _differences(command, release, "{dest} was {old} and is {new}"):
        command.notices.append(
            f"{flag} dates this script to megatron-core {major}.{minor} or before, and defaults "
            f"have changed since: {differences}. --megatron-version "
            f"{major}.{max(minor, FIRST[1])} restores them, and 0.{CURRENT[1]} keeps today's."
        )


def _parse_release(command: Command) -> Release | None:
    match = re.fullmatch(r"(?:core_)?[rv]?(\d+)\.(\d+)(\.\w+)?", command.args.megatron_version)
    if match and FIRST <= (release := (int(match[1]), int(match[2]))) <= CURRENT:
        return release
    command.problems.append(
        f"{command.spell('megatron_version')}: give a release from 0.{FIRST[1]} to 0.{CURRENT[1]}."
    )
    return None


def _changes_since(command: Command, release: Release) -> list[Change]:
    return [
        change
        for change in CHANGES
        if change.since <= release < change.changed_in
        and not command.user_wrote(change.dest)
        and change.old_value(command.args) not in (None, getattr(command.args, change.dest))
    ]


def _had_extra_token(args: Namespace, release: Release) -> bool:
    is_null = args.tokenizer_type == "NullTokenizer"
    return is_null and args.vocab_size is not None and release < _NULL_TOKENIZER_SHRANK


def _differences(command: Command, release: Release, template: str) -> str:
    """`template` words one change, from its `dest` and its `old` and `new` values."""
    args = command.args
    differences = [
        template.format(dest=each.dest, old=each.old_value(args), new=getattr(args, each.dest))
        for each in _changes_since(command, release)
        if each.affects(args)
    ]
    if _had_extra_token(args, release):
        differences.append("NullTokenizer had one token more than --vocab-size")
    return ", ".join(differences)


def _restore(command: Command, release: Release) -> None:
    args = command.args
    if restored := _differences(command, release, "{dest} {old}"):
        command.notices.append(f"{command.spell('megatron_version')} restores: {restored}.")
    for change in _changes_since(command, release):
        command.override(change.dest, change.old_value(args), OLD_DEFAULT)
    if _had_extra_token(args, release):
        command.override("vocab_size", args.vocab_size + 1, "plus one, by --megatron-version")
