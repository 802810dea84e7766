"""A feature's own defaults for a run's flags."""

import shlex
from typing import Any

from megatron_ext.arguments.command import Command

# A default is left out if any of these says the same in another way.
_RIVALS = {
    "train_epochs": "train_iters train_samples train_full_dataset skip_train mock_data",
    "seq_length": "encoder_seq_length",
    "global_batch_size": "step_batch_size_schedule",
    "lr_warmup_fraction": "lr_warmup_iters lr_warmup_samples",
    "split": "train_data_path valid_data_path test_data_path per_split_data_args_path mock_data",
    "eval_iters": "full_validation",
}


def set_defaults(command: Command, defaults: dict[str, Any], flag: str) -> None:
    """Set those that the user has not, and say that `flag` did. A value of `None` is left out."""
    chosen = []
    for dest, value in defaults.items():
        rivals = [dest, *_RIVALS.get(dest, "").split()]
        if value is not None and not any(map(command.user_wrote, rivals)):
            command.override(dest, value, f"{flag}'s default")
            command.pinned.add(dest)  # So that it also beats the checkpoint's value.
            chosen.append(dest)
    if chosen:
        command.notices.append(f"{flag} sets {shlex.join(command.words_for(chosen))}")
