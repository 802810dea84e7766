"""P-tuning as a training run: its defaults, its data and its forward step."""

import functools
import math
import random
import statistics
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.datasets.utils import Split
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_tokenizer

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.lengths import global_batch
from megatron_ext.arguments.tuning_options import PTuneOptions, TableOptions
from megatron_ext.data.cycling import Cycled
from megatron_ext.errors import UsageError, collecting, print_notices
from megatron_ext.features.ptuning.classifier import Classifier, template_text
from megatron_ext.features.ptuning.prediction import SETTINGS_VERSION
from megatron_ext.features.ptuning.rows import Classes, Row, read_rows
from megatron_ext.rules.values import not_positive, out_of_range
from megatron_ext.training.report import MEAN_LENGTH
from megatron_ext.training.run import train

_SOURCE = "ptune's default"
_DEFAULTS = {
    "use_checkpoint_args": True,
    "auto_resume": True,
    "transformer_impl": "torch",
    "compile": False,  # Every step has another length.
    "micro_batch_size": 16,
    "lr_decay_style": "cosine",
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "num_workers": 0,
    "log_interval": 20,
}
_PADDING = -1


def read_splits(command: Command) -> dict[str, list[Row]]:
    """Also puts the classifier's settings among the arguments, which checkpoints store."""
    args, problems, splits = command.args, command.problems, {}
    options = PTuneOptions.from_args(args)
    problems += out_of_range(command)
    limits = (f"max_{split}_samples" for split in ("train", "valid", "test"))
    problems += not_positive(command, "prompt_encoder_layers", *limits)
    if not 0 <= options.prompt_encoder_dropout < 1:
        problems.append("--prompt-encoder-dropout must be at least 0 and below 1.")
    if missing := [dest for dest in ("classes", "train_file", "save") if not getattr(args, dest)]:
        problems.append(f"missing {', '.join(map(command.flag, missing))}.")
    if not (args.load or args.pretrained_checkpoint):
        problems.append("missing --load, the GPT to start from.")
    if problems:
        raise UsageError(*problems)
    classes = Classes(args.classes)
    template = template_text(options.template, options.pseudo_token)
    args.prompt_tuning = {
        "version": SETTINGS_VERSION,
        "template": template,
        "pseudo_token": options.pseudo_token,
        "classes": options.classes,
        "layers": options.prompt_encoder_layers,
        "dropout": options.prompt_encoder_dropout,
        "trains_model": options.train_language_model,
    }
    command.pinned.add("prompt_tuning")
    for split in ("train", "valid", "test"):
        with collecting(problems):
            if path := getattr(options, f"{split}_file"):
                rows = read_rows(path, TableOptions.from_args(args), classes)
                limit = min(len(rows), getattr(options, f"max_{split}_samples") or len(rows))
                chosen = random.Random(args.seed).sample(range(len(rows)), limit)
                splits[split] = [rows[number] for number in sorted(chosen)]
    if problems:
        raise UsageError(*problems)
    return splits


def _choose_defaults(command: Command, splits: dict[str, list[Row]]) -> None:
    args = command.args
    defaults = _DEFAULTS | {"lr": 2e-5 if args.train_language_model else 1e-3}
    defaults |= {"finetune": bool(args.load), "keep_last_checkpoints": 1}
    if not command.given("lr_warmup_iters"):
        defaults["lr_warmup_fraction"] = 0.1
    if "valid" in splits:
        defaults |= {"keep_best_checkpoints": 1, "validation_metric": "accuracy"}
        defaults |= {} if command.given("validation_metric") else {"validation_goal": "max"}
    for dest, value in defaults.items():
        if not command.has_say(dest):
            command.choose(dest, value, _SOURCE)
            command.pinned.add(dest)

    batch, epochs = global_batch(command), args.train_epochs or 1
    interval = math.ceil(epochs * len(splits["train"]) / batch / math.ceil(epochs))
    args.train_iters = args.train_iters or interval * math.ceil(epochs)
    command.adapt(eval_interval=min(interval, args.train_iters))
    command.adapt(save_interval=args.eval_interval)
    args.eval_iters = math.ceil(
        len(splits.get("valid", [])) / (args.eval_global_batch_size or batch)
    )


class _Task(Callback):
    """A sample is only a row's number. Its tokens are looked up in the forward step."""

    def __init__(self, command: Command, splits: dict[str, list[Row]]) -> None:
        self.args, self.splits = command.args, splits

    def datasets(self, sample_counts: Any) -> list[Any]:
        args, notices = self.args, list[str]()
        length = min(args.seq_length, args.max_position_embeddings)
        self.classifier = Classifier(args.prompt_tuning, get_tokenizer(), length)
        self.encoded = {
            split: self.classifier.encode([row.text for row in self.splits.get(split, [])], notices)
            for split in ("train", "valid")
        }
        if dist.get_rank() == 0:
            print_notices(notices)
        training = Cycled(
            range(len(self.splits["train"])), Split.train, sample_counts[0], args.seed
        )
        if "valid" not in self.splits:
            return [training, None, None]
        # Each validation is one whole pass, whose last batch is filled up.
        rows = list(range(len(self.splits["valid"])))
        rows += [_PADDING] * (-len(rows) % (args.eval_global_batch_size or args.global_batch_size))
        return [training, Cycled(rows, Split.valid, sample_counts[1], 0), None]

    def forward_step(self, iterator: Iterator[torch.Tensor], model: Any) -> Any:
        split, numbers = "train" if model.training else "valid", next(iterator).tolist()
        scores = self.classifier.scores(model, [self.encoded[split][number] for number in numbers])
        labels = [_PADDING if n == _PADDING else self.splits[split][n].label for n in numbers]
        return scores, functools.partial(_loss, torch.tensor(labels, device=scores.device))

    def on_train_start(self, context: CallbackContext) -> None:
        context.user_state[MEAN_LENGTH] = statistics.fmean(map(len, self.encoded["train"]))

    def on_train_end(self, context: CallbackContext) -> None:
        if context.train_state.iteration % self.args.eval_interval == 0:
            context.train_state.do_valid = False  # It has just been done.


def _loss(labels: torch.Tensor, scores: torch.Tensor) -> Any:
    loss = F.cross_entropy(scores, labels, ignore_index=_PADDING, reduction="sum")
    count, right = (labels != _PADDING).sum(), (scores.argmax(dim=1) == labels).sum()
    report = {"lm loss": loss.detach(), "accuracy": right.float()}
    return loss, count.int(), {name: torch.stack([v, count.float()]) for name, v in report.items()}


def ptune(command: Command, splits: dict[str, list[Row]]) -> None:
    _choose_defaults(command, splits)
    task = _Task(command, splits)

    def provide(sample_counts: Any) -> list[Any]:
        return task.datasets(sample_counts)

    provide.is_distributed = True  # type: ignore[attr-defined]
    train(command, None, task.forward_step, provide, [task])
