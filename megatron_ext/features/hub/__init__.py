"""From a Hugging Face model to a tuned one in one command: `--hf-model` and `--export-hf`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_ext.arguments.options import InToy, Options, Use, option
from megatron_ext.arguments.settings import CHECKPOINT
from megatron_ext.checkpoints.architecture import normalized, with_defaults
from megatron_ext.checkpoints.folders import step_of
from megatron_ext.checkpoints.stored_args import apply_checkpoint_args
from megatron_ext.compat import devices
from megatron_ext.errors import Omission, UsageError
from megatron_ext.feature import Feature
from megatron_ext.features.hub.defaults import (
    balancing_coefficient,
    choose_defaults,
    fit_to_a_short_run,
)
from megatron_ext.files.atomic import unwritable
from megatron_ext.files.new_folder import require_unused
from megatron_ext.job.inputs import Inputs
from megatron_ext.launch.machine import Machine

if TYPE_CHECKING:
    from megatron_ext.convert.exporting import Export
    from megatron_ext.preflight.toy import Toy

_ANY_USE = (Use.TRAIN, Use.INFERENCE, Use.INSPECT)


@dataclass
class HubOptions(Options):
    """A Hugging Face model to start from."""

    hf_model: str | None = option(None, uses=_ANY_USE, toy=InToy.DROPPED)
    """A name on the Hub, or a folder. It is converted once, into a cache, and supplies the
    architecture, the tokenizer and defaults for the rest."""

    hf_revision: str | None = option(None, needs="hf_model", uses=_ANY_USE, toy=InToy.DROPPED)
    """The model's branch, tag or commit."""


class HubModel(Feature):
    name = "Hugging Face models"
    options = HubOptions
    switch = "hf_model"

    def find_model(self) -> None:
        from megatron_ext.features.hub import source

        command, args = self.command, self.args
        if "load" not in command.actions:  # Such a command needs only a tokenizer.
            files = source.small_files(args.hf_model, args.hf_revision)
            command.set_default(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(files))
            return
        is_a_run = "pretrained_checkpoint" in command.actions
        rival = "pretrained_checkpoint" if is_a_run else "load"
        if getattr(args, rival):
            raise UsageError(f"--hf-model and {command.flag(rival)} both name a model. Keep one.")
        if is_a_run and args.finetune and args.load:
            raise UsageError("--hf-model and --load with --finetune both name a model. Keep one.")
        model = source.Source(args.hf_model, args.hf_revision)
        if not is_a_run:
            args.load = str(model.converted())
            command.drop("hf_model")
            command.drop("hf_revision")
            return
        if command.loads_weights and command.opens_files:
            # As no flag, so that the saved config names the model, and not this machine's cache.
            args.pretrained_checkpoint = str(model.converted())
            apply_checkpoint_args(command)  # Now, since the defaults need the tokenizer.
            args.use_checkpoint_args = False
        else:
            model.describe_to(command)
        choose_defaults(command, with_defaults(model.values))

    def adapt(self) -> None:
        command = self.command
        if command.loads_weights and command.opens_files:
            # The saved config names the model, and not its sizes or this machine's cache.
            command.resolved = [each for each in command.resolved if each.source != CHECKPOINT]

    def problems(self) -> Iterable[str]:
        fit_to_a_short_run(self.command)
        return ()

    def for_export(self, export: Export) -> None:
        """The balancing coefficient goes back as it came, if the run had it in our units."""
        from megatron_ext.convert.hf_config import read_config
        from megatron_ext.convert.origin import Origin

        model = export.model
        if getattr(model, "hf_model", None) and model.num_experts:
            source = with_defaults(read_config(Origin.of(model).config))
            if model.moe_aux_loss_coeff == balancing_coefficient(source):
                model.moe_aux_loss_coeff = source.moe_aux_loss_coeff

    def fit(self, machine: Machine) -> None:
        args = self.args
        if args.device != "cuda" or args.fp16 or args.bf16 or self.command.user_wrote("bf16"):
            return
        if machine.assumed or devices.generation() >= devices.AMPERE:
            args.bf16 = True
            self.command.notices.append("on this GPU, --hf-model also sets --bf16.")

    def shrink(self, toy: Toy) -> None:
        toy.changes["bf16"] = self.args.bf16 or None


@dataclass
class FinalExportOptions(Options):
    """A Hugging Face model to end with."""

    export_hf: str | None = option(None, toy=InToy.DROPPED)
    """A new folder for the final model. Adapters are merged into it."""

    export_dtype: str = option(
        "source",
        needs="export_hf",
        toy=InToy.DROPPED,
        choices=["source", "float32", "bfloat16", "float16"],
    )
    """source is that of the Hugging Face model that the run began with, or else the run's."""


class FinalExport(Feature):
    name = "the final export"
    options = FinalExportOptions
    switch = "export_hf"
    is_done = False

    def problems(self) -> Iterator[str]:
        args = self.args
        if not args.save or "://" in args.save:
            yield Omission("--export-hf reads the run's last checkpoint, so it needs --save DIR.")
        elif Path(args.save).resolve().is_relative_to(Path(args.export_hf).resolve()):
            yield "--export-hf needs a folder of its own, not that of --save."
        if args.ckpt_format not in ("torch_dist", "fsdp_dtensor"):
            yield f"--export-hf cannot read {self.command.spell('ckpt_format')}."
        yield from self.command.refusing("skip_train freeze_all_layers", "--export-hf")
        if not self.command.task.packs_documents and not self.command.task.reads_corpora:
            yield f"--export-hf does not support {self.command.task.name}."

    def open_files(self, inputs: Inputs) -> Iterator[str]:
        """What would fail after the run fails now."""
        from megatron_ext.convert.hf_config import write_config
        from megatron_ext.convert.origin import Origin

        target = self.args.export_hf
        resumed = inputs.checkpoint and inputs.checkpoint.resumed_step
        steps = inputs.configs.final.train.train_iters
        has_ended = resumed and steps and (step_of(resumed) or 0) >= steps
        if has_ended and Path(target, "config.json").exists():  # As when a job is queued again.
            self.command.notices.append(f"the run has ended, and {target} is left as it is.")
            self.is_done = True
            return
        require_unused(Path(target))
        if reason := unwritable(os.path.dirname(os.path.abspath(target))):
            yield f"{self.command.spell('export_hf')}: {reason}."
        origin = Origin.of(self.args)
        write_config(normalized(self.args), inputs.tokenizer.vocab_size, origin.config)

    def finish(self) -> None:
        from megatron_ext.convert.exporting import export_command

        args = self.args
        if args.rank == 0 and not self.is_done:
            paths = [os.path.abspath(each) for each in (args.save, args.export_hf)]
            export_command([*paths, "--dtype", args.export_dtype])
