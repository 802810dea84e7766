"""P-tuning as a task: a GPT becomes a text classifier by learning a few virtual prompt tokens.

`megatron-ext ptune FLAGS` is `train --task ptune FLAGS`. A checkpoint stores the classifier's
settings, so this feature is also on when any other command loads one.
"""

from __future__ import annotations

import random
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from megatron.training.callbacks import Callback

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.exclusive import FSDP, SPLIT_FORWARD
from megatron_ext.errors import Omission, UsageError, collecting
from megatron_ext.feature import Task
from megatron_ext.features.ptuning import defaults, steps
from megatron_ext.features.ptuning.classifier import Classifier, template_text
from megatron_ext.features.ptuning.model import PromptedConfig, PromptSettings
from megatron_ext.features.ptuning.options import PTuneOptions, TableOptions
from megatron_ext.features.ptuning.rows import Classes, Row, read_rows
from megatron_ext.files.versions import require_known_version
from megatron_ext.job.inputs import Inputs
from megatron_ext.models.builder import GPTConfig
from megatron_ext.toolkit.adapters import AdapterFeature
from megatron_ext.training.run import Run

if TYPE_CHECKING:
    from megatron_ext.convert.exporting import Export
    from megatron_ext.preflight.toy import Toy

SETTINGS_VERSION = 1
_SPLITS = ("train", "valid", "test")
_UNSUPPORTED = f"""
    {FSDP} {SPLIT_FORWARD} lora_rank data_path mock_data ckpt_format logits_load_directory
    logits_save_directory rampup_batch_size step_batch_size_schedule full_validation train_samples
    train_full_dataset eval_iters train_data_path valid_data_path test_data_path
"""
_UNREAD_ROWS = 1000
_TOY_ROWS = 16
_TOY_LENGTH = 256


class PTuning(AdapterFeature, Task):
    name = "ptune"
    switch = "megatron_ext_task"
    task_name = "ptune"
    own_options = (PTuneOptions, TableOptions)
    has_own_activations = True

    def __init__(self, command: Command) -> None:
        super().__init__(command)
        self.settings: dict[str, Any] = {}
        """What a checkpoint stores as `prompt_tuning`."""
        self.rows: dict[str, list[Row]] = {}
        """By split, for those that have a file."""

    def is_on(self) -> bool:
        return self.is_chosen() or bool(self.settings)

    def owns(self, name: str) -> bool:
        return "prompt_encoder." in name

    def freezes_base(self) -> bool:
        return not self.settings.get("trains_model")

    def needs_data_path(self) -> bool:
        return False

    def set_defaults(self) -> None:
        if not self.is_chosen():
            return
        starts = ("load", "pretrained_checkpoint", "hf_model")
        if not any(getattr(self.args, dest, None) for dest in starts):
            # At once, since nearly every other flag would come from there.
            raise UsageError(
                *self.command.problems, *self._missing(), "missing --load, the GPT to start from."
            )
        defaults.choose_defaults(self.command)

    def restore(self, stored: Namespace) -> None:
        settings = getattr(stored, "prompt_tuning", None)
        if settings and not self.is_chosen():
            require_known_version(settings["version"], SETTINGS_VERSION, "the classifier")
            self.settings = settings

    def adapt(self) -> None:
        command = self.command
        if not self.is_chosen():
            return
        command.problems += self._missing()
        with collecting(command.problems):
            self.settings = self._settings()
            if command.opens_files and self.args.classes:
                self._read_rows()
        counts = {split: len(rows) for split, rows in self.rows.items()}
        unread_valid = _UNREAD_ROWS if self.args.valid_file else 0
        defaults.choose_lengths(
            command, counts.get("train", _UNREAD_ROWS), counts.get("valid", unread_valid)
        )

    def _missing(self) -> Iterator[str]:
        needed = [] if self.command.is_only_planned else ["classes", "train_file", "save"]
        if flags := [self.command.flag(dest) for dest in needed if not getattr(self.args, dest)]:
            yield Omission(f"missing {', '.join(flags)}.")

    def _settings(self) -> dict[str, Any]:
        options = PTuneOptions.from_args(self.args)
        if options.classes:
            Classes(options.classes)  # It refuses words that cannot be told apart.
        return {
            "version": SETTINGS_VERSION,
            "template": template_text(options.template, options.pseudo_token),
            "pseudo_token": options.pseudo_token,
            "classes": options.classes,
            "layers": options.prompt_encoder_layers,
            "dropout": options.prompt_encoder_dropout,
            "trains_model": options.train_language_model,
        }

    def _read_rows(self) -> None:
        args = self.args
        for split in _SPLITS:
            path = getattr(args, f"{split}_file")
            if not path:
                continue
            with collecting(self.command.problems):
                rows = read_rows(path, TableOptions.from_args(args), Classes(args.classes))
                count = min(len(rows), getattr(args, f"max_{split}_samples") or len(rows))
                chosen = random.Random(args.seed).sample(range(len(rows)), count)
                self.rows[split] = [rows[number] for number in sorted(chosen)]

    def problems(self) -> Iterator[str]:
        if self.is_chosen():
            yield from self.command.refusing(_UNSUPPORTED, "ptune")
            if self.args.transformer_impl != "torch":
                yield "ptune needs --transformer-impl torch."
        elif self.command.reads_data or not self.args.skip_train:
            yield "that checkpoint is a classifier. megatron-ext ptune continues it."

    def open_files(self, inputs: Inputs) -> Iterator[str]:
        yield from super().open_files(inputs)
        if self.is_chosen():
            length = min(self.args.seq_length, self.args.max_position_embeddings)
            classifier = Classifier(self.settings, inputs.tokenizer, length)
            self.examples = steps.Examples(classifier, self.rows, self.command.notices)

    def model_config(self, config: GPTConfig) -> GPTConfig:
        settings = self.settings
        tokens = settings["template"].count(settings["pseudo_token"])
        prompt = PromptSettings(tokens, settings["layers"], settings["dropout"])
        return PromptedConfig.extending(config, prompt=prompt)

    def datasets(self, run: Run, counts: Any, vp_stage: int | None) -> Any:
        batch = self.args.eval_global_batch_size or self.args.global_batch_size
        return self.examples.datasets(counts, batch, self.args.seed)

    def forward_step(self, run: Run) -> Callable[..., Any]:
        return self.examples.forward_step

    def callbacks(self, run: Run) -> dict[str, Callback]:
        return {"PTuning": steps.Bookkeeping(self.examples, self.args.eval_interval)}

    def finish(self) -> None:
        from megatron_ext.features.ptuning.prediction import report_on_best_step

        report_on_best_step(self.command, self.rows)

    def describe(self, args: Namespace | None) -> dict[str, Any]:
        settings = getattr(args, "prompt_tuning", None) or {}
        return {name: value for name, value in settings.items() if name != "version"}

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"prompt_tuning": self.settings}

    def for_export(self, export: Export) -> None:
        if self.describe(export.model):
            raise UsageError(
                f"{export.step} is a classifier, whose prompt encoder transformers lacks."
            )

    def shrink(self, toy: Toy) -> None:
        if toy.skips_files:
            raise UsageError("ptune needs its texts and tokenizer. Leave --skip-files out.")
        toy.start_from_a_base()
        for split in _SPLITS:
            toy.changes[f"{split}_file"] = getattr(self.args, f"{split}_file")
            toy.changes[f"max_{split}_samples"] = _TOY_ROWS
        # The template has to fit, and the number of validation batches follows from the rows.
        length = min(self.args.seq_length, _TOY_LENGTH)
        toy.changes |= {"seq_length": length, "max_position_embeddings": length, "eval_iters": None}
