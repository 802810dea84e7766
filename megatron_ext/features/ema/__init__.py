"""An exponential moving average of the trained weights, and the use of it in their place."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from megatron.training.callbacks import Callback

from megatron_ext.arguments.exclusive import FSDP
from megatron_ext.arguments.options import InToy, Options, Use, option
from megatron_ext.checkpoints.checkpoint import Checkpoint
from megatron_ext.checkpoints.loading import Load
from megatron_ext.feature import Feature
from megatron_ext.features.ema import average
from megatron_ext.job.inputs import Inputs
from megatron_ext.toolkit.adapters import freezes_base, has_adapters
from megatron_ext.training.run import Run

if TYPE_CHECKING:
    from megatron_ext.convert.exporting import Export


@dataclass
class EMAOptions(Options):
    """An exponential moving average of the trained weights, kept in fp32."""

    ema_decay: float | None = option(None, above=0, below=1)
    """The share of the average that each update keeps, such as 0.999. It turns the average on."""

    ema_start_step: int = option(0, at_least=0, needs="ema_decay", toy=1)
    """The average starts as the weights after this step."""

    ema_update_interval: int = option(1, at_least=1, needs="ema_decay", toy=1)
    """The steps from one update to the next."""

    ema_seed_checkpoint: str | None = option(None, needs="ema_decay", toy=InToy.DROPPED)
    """Start from this checkpoint's average instead, or from its weights if it has none."""

    use_ema: bool = option(False, toy=InToy.DROPPED, uses=tuple(Use))
    """Take a checkpoint's average in place of its weights."""


_UNSUPPORTED = f"""
    {FSDP} use_precision_aware_optimizer optimizer_cpu_offload fp8_param_gather freeze_all_layers
"""


class EMA(Feature):
    name = "EMA"
    options = EMAOptions
    switch = "ema_decay"

    def is_on(self) -> bool:
        return bool(self.args.ema_decay or self.args.use_ema)

    def bytes_per_trained_weight(self) -> float:
        return 4 if self.args.ema_decay else 0

    def problems(self) -> Iterator[str]:
        args = self.args
        if args.ema_decay:
            yield from self.command.refusing(_UNSUPPORTED, "--ema-decay")
        if args.use_ema and not (args.load or args.pretrained_checkpoint):
            yield "--use-ema needs --load or --pretrained-checkpoint."

    def open_files(self, inputs: Inputs) -> Iterator[str]:
        args = self.args
        loaded = inputs.checkpoint
        if args.ema_decay and args.ema_seed_checkpoint and not (loaded and loaded.is_resumed):
            average.seed_folder(args.ema_seed_checkpoint)
        if not (args.use_ema and loaded):
            return
        if not self._starts_from_the_average(loaded):
            self.command.notices.append(
                "--use-ema applies only to a run's start, and this one resumes from its own "
                "weights. To start a new run from the average, add --finetune."
            )
            return
        # Every later load of the frozen model would take its plain weights.
        if freezes_base(self.command) and not has_adapters(self.command, loaded.args):
            yield (
                "--use-ema: an average cannot be the frozen model. Make it a checkpoint first, "
                "with export-hf --use-ema and import-hf."
            )
        average.average_in(loaded.folder)

    def _starts_from_the_average(self, loaded: Checkpoint) -> bool:
        return self.args.use_ema and (loaded.weights_only or self.args.skip_train)

    def callbacks(self, run: Run) -> dict[str, Callback]:
        args = self.args
        if not args.ema_decay or args.skip_train:
            return {}
        loaded = run.job.inputs.checkpoint
        averager = average.Averager(
            decay=args.ema_decay,
            start_step=args.ema_start_step,
            interval=args.ema_update_interval,
            seed=args.ema_seed_checkpoint,
            resumed=loaded.resumed_step if loaded else None,
        )
        return {average.NAME: averager}

    def after_load(self, load: Load) -> None:
        if self._starts_from_the_average(load.checkpoint):
            average.load_average(load.models, load.checkpoint.folder)
            if load.optimizer is not None:
                load.optimizer.reload_model_params()

    def for_export(self, export: Export) -> None:
        if self.args.use_ema:
            export.overlay(average.average_in(export.step))
