"""What a run with `--hf-model` does unless it is told otherwise."""

import math
from argparse import Namespace
from contextlib import suppress
from typing import Any

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.lengths import batch_unit, sample_length
from megatron_ext.checkpoints.architecture import normalized
from megatron_ext.checkpoints.stored_args import read_stored_args
from megatron_ext.errors import UsageError
from megatron_ext.rules.upstream import as_usage_error
from megatron_ext.rules.values import check_ranges
from megatron_ext.toolkit.adapters import freezes_base
from megatron_ext.toolkit.defaults import set_defaults
from megatron_ext.training.pretraining import Pretraining

_SOURCE = "--hf-model's default"
_LONGEST_SAMPLE = 2048
_USUAL_BATCH = 8
_FEWEST_STEPS = 32  # In an epoch, as far as the data allow.
_TOO_FEW_STEPS = 10
_LENGTH_UNIT = 64


def choose_defaults(command: Command, source: Namespace) -> None:
    """`source` has the model's own arguments."""
    if not isinstance(command.task, Pretraining):  # Another task has its own.
        set_defaults(command, {"moe_aux_loss_coeff": balancing_coefficient(source)}, "--hf-model")
        return
    args = command.args
    check_ranges(command)
    shape = _shape_of_resumed_run(command)
    length, batch = shape or _batch_shape(command, command.task, source.max_position_embeddings)
    validates = args.split or args.valid_data_path or args.per_split_data_args_path
    defaults: dict[str, Any] = {
        "seq_length": length,
        "micro_batch_size": 1,
        "global_batch_size": batch,
        "train_epochs": 1 if command.task.reads_corpora else 3,
        "lr": 2e-4 if freezes_base(command) else 2e-5,
        "lr_decay_style": "cosine",
        "lr_warmup_fraction": 0.03,
        "weight_decay": 0.0,
        "moe_aux_loss_coeff": balancing_coefficient(source),
        "split": "100,0,0",
        "eval_iters": 10 if validates else 0,
        "eval_interval": 100,
        "log_interval": 1,
        "save_interval": 500 if args.save else None,
    }
    set_defaults(command, defaults, "--hf-model")


def balancing_coefficient(source: Namespace) -> float | None:
    """transformers pools its layers and counts each of a token's experts. Megatron does neither."""
    layers = sum(normalized(source).moe_layer_freq)
    if not (layers and source.moe_aux_loss_coeff):
        return None
    return source.moe_aux_loss_coeff * source.moe_router_topk / layers


def fit_to_a_short_run(command: Command) -> None:
    """Once its length is known. A warm-up's first step has a rate of 0."""
    args = command.args
    steps = args.train_iters
    if not steps or args.skip_train:
        return
    warm_up = command.settings.get("lr_warmup_fraction")
    if warm_up and warm_up.source == _SOURCE and steps * args.lr_warmup_fraction < 1:
        command.drop("lr_warmup_fraction")
        command.resolved.remove(warm_up)
        command.notices.append("so short a run goes without the warm-up.")
    if steps < _TOO_FEW_STEPS and args.train_epochs:
        length = " or --seq-length" if isinstance(command.task, Pretraining) else ""
        command.notices.append(
            f"WARNING: the data make only {steps} steps, which will teach the model little. Lower "
            f"--global-batch-size{length}, or raise --train-epochs."
        )


def _shape_of_resumed_run(command: Command) -> tuple[int, int] | None:
    """On another number of ranks, the same rules would pack the data otherwise."""
    args = command.args
    for dest in ("save", "load") if args.auto_resume else ("load",):
        if getattr(args, dest) and command.opens_files:
            with as_usage_error(command):
                _, stored = read_stored_args(args, dest)
            if stored is not None:
                return stored.seq_length, stored.global_batch_size
    return None


def _batch_shape(command: Command, task: Pretraining, positions: int) -> tuple[int, int]:
    """A sample's length, and the samples in a step. A small file would all go into one step."""
    args = command.args
    is_typed = command.user_wrote("seq_length") or command.user_wrote("encoder_seq_length")
    length = sample_length(args) if is_typed else min(positions, _LONGEST_SAMPLE)
    unit = args.global_batch_size or batch_unit(args)
    units = math.ceil(_USUAL_BATCH / unit)
    sizes = None
    with suppress(UsageError):  # The task reports that itself.
        sizes = task.example_sizes() if command.opens_files else None
    if sizes and length > 0:
        longest, tokens = sizes
        per_sample = tokens // (_FEWEST_STEPS * unit)
        units = max(1, min(units, per_sample // length))
        length = min(length, _LENGTH_UNIT * math.ceil(max(1, longest, per_sample) / _LENGTH_UNIT))
    return length, unit * units
