"""What a p-tuning run does unless it is told otherwise."""

import math
from typing import Any

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.lengths import global_batch

_SOURCE = "ptune's default"
_DEFAULTS = {
    "use_checkpoint_args": True,
    "transformer_impl": "torch",
    "compile": False,  # Every step has another length.
    "micro_batch_size": 16,
    "lr_decay_style": "cosine",
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "num_workers": 0,
    "log_interval": 20,
}


def choose_defaults(command: Command) -> None:
    args = command.args
    defaults: dict[str, Any] = dict(_DEFAULTS)
    defaults["lr"] = 2e-5 if args.train_language_model else 1e-3
    defaults["finetune"] = bool(args.load)
    if not command.given("lr_warmup_iters"):
        defaults["lr_warmup_fraction"] = 0.1
    if args.save:
        defaults |= {"auto_resume": True, "keep_last_checkpoints": 1}
    if args.save and args.valid_file:
        defaults |= {"keep_best_checkpoints": 1, "validation_metric": "accuracy"}
        if not command.given("validation_metric"):
            defaults["validation_goal"] = "max"
    for dest, value in defaults.items():
        if not command.user_wrote(dest):
            command.override(dest, value, _SOURCE)
            command.pinned.add(dest)  # So that they also beat the values of the GPT's checkpoint.


def choose_lengths(command: Command, training_rows: int, validation_rows: int) -> None:
    """Each epoch ends in a save, and in a validation on all rows."""
    args = command.args
    batch = global_batch(args)
    epochs = args.train_epochs or 1
    interval = math.ceil(epochs * training_rows / batch / math.ceil(epochs))
    args.train_iters = args.train_iters or interval * math.ceil(epochs)
    command.set_default(eval_interval=min(interval, args.train_iters))
    command.set_default(save_interval=args.eval_interval)
    args.eval_iters = math.ceil(validation_rows / (args.eval_global_batch_size or batch))
