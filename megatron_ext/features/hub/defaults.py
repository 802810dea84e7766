"""What a run with `--hf-model` does unless it is told otherwise."""

import math
import shlex
from typing import Any

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.lengths import batch_unit
from megatron_ext.toolkit.adapters import freezes_base
from megatron_ext.training.pretraining import Pretraining

_SOURCE = "--hf-model's default"
_LONGEST_SAMPLE = 2048
_SMALLEST_BATCH = 4
# A default is left out if any of these says the same in another way.
_RIVALS = {
    "train_epochs": "train_iters train_samples train_full_dataset skip_train mock_data",
    "seq_length": "encoder_seq_length",
    "global_batch_size": "step_batch_size_schedule",
    "lr_warmup_fraction": "lr_warmup_iters lr_warmup_samples",
    "split": "train_data_path valid_data_path test_data_path per_split_data_args_path mock_data",
    "eval_iters": "full_validation",
}


def choose_defaults(command: Command, positions: int) -> None:
    if not isinstance(command.task, Pretraining):  # Another task has its own.
        return
    args = command.args
    unit = batch_unit(args)
    validates = args.split or args.valid_data_path or args.per_split_data_args_path
    defaults: dict[str, Any] = {
        "seq_length": min(positions, _LONGEST_SAMPLE),
        "micro_batch_size": 1,
        "global_batch_size": unit * math.ceil(_SMALLEST_BATCH / unit),
        "train_epochs": 1 if command.task.reads_corpora else 3,
        "lr": 2e-4 if freezes_base(command) else 2e-5,
        "lr_decay_style": "cosine",
        "lr_warmup_fraction": 0.03,
        "weight_decay": 0.0,
        "split": "100,0,0",
        "eval_iters": 10 if validates else 0,
        "eval_interval": 100,
        "log_interval": 1,
        "save_interval": 500 if args.save else None,
    }
    chosen = []
    for dest, value in defaults.items():
        rivals = [dest, *_RIVALS.get(dest, "").split()]
        if value is not None and not any(map(command.user_wrote, rivals)):
            command.override(dest, value, _SOURCE)
            command.pinned.add(dest)  # So that it also beats the checkpoint's value.
            chosen.append(dest)
    if chosen:
        command.notices.append(f"--hf-model sets {shlex.join(command.words_for(chosen))}")
