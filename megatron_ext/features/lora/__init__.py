"""LoRA: train low-rank adapters on a frozen model, and save only those."""

from __future__ import annotations

import functools
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_ext.arguments.exclusive import FSDP
from megatron_ext.arguments.options import InToy, Options, Role, Use, option
from megatron_ext.checkpoints.frozen_base import find_base, only
from megatron_ext.checkpoints.loading import Load
from megatron_ext.errors import UsageError, collecting
from megatron_ext.feature import ModelHook
from megatron_ext.features.lora import attaching, targets
from megatron_ext.features.lora.adapters import LoRASettings
from megatron_ext.features.lora.peft_config import CONFIG
from megatron_ext.features.lora.targets import DEFAULT_TARGETS, TABLES, TARGETS
from megatron_ext.job.inputs import Inputs
from megatron_ext.toolkit.adapters import AdapterFeature, has_adapters

if TYPE_CHECKING:
    from megatron_ext.checkpoints.checkpoint import Checkpoint
    from megatron_ext.convert.exporting import Export
    from megatron_ext.features.lora.peft_adapter import PeftAdapter
    from megatron_ext.inference.model import LanguageModel
    from megatron_ext.preflight.toy import Toy


@dataclass
class LoRAOptions(Options):
    """Low-rank adapters on a frozen model."""

    lora_rank: int | None = option(None, at_least=1, checkpoint=Role.SHAPE, toy=2)
    """The rank of each adapter. It turns LoRA on."""

    lora_alpha: float | None = option(None, above=0, needs="lora_rank", checkpoint=Role.MEANING)
    """Updates are scaled by alpha / rank. By default, twice the rank."""

    lora_dropout: float = option(
        0.0, at_least=0, below=1, needs="lora_rank", checkpoint=Role.RESTORED
    )
    """The dropout on an adapter's input."""

    lora_targets: list[str] = option(
        list(DEFAULT_TARGETS), needs="lora_rank", checkpoint=Role.SHAPE, choices=TARGETS
    )
    """The linears to adapt. fc1 and fc2 are those of dense MLPs, not of experts."""

    lora_modules_to_save: list[str] | None = option(
        None, needs="lora_rank", checkpoint=Role.SHAPE, choices=tuple(TABLES)
    )
    """The weights to train in full beside the adapters. A model that ties them needs both."""

    lora_load: str | None = option(None, toy=InToy.DROPPED)
    """The folder of a PEFT adapter to start from. It sets the other --lora flags."""

    adapter: bool = option(False, uses=(Use.EXPORT,))
    """Write a LoRA checkpoint as a PEFT adapter, instead of merging it into its base."""


_UNSUPPORTED = f"""
    {FSDP} retro_add_retriever freeze_all_layers freeze_base_model_for_mtp
    use_transformer_engine_op_fuser use_grouped_gemm_for_dense_mlp fp8_param_gather
    moe_use_upcycling ckpt_format non_persistent_ckpt_type
"""
_USUAL_RANK = 8


class LoRA(AdapterFeature):
    name = "LoRA"
    options = LoRAOptions
    switch = "lora_rank"
    has_own_activations = True

    peft: PeftAdapter | None = None
    """That of --lora-load, until its weights are in the model."""

    def is_on(self) -> bool:
        return bool(self.args.lora_rank or self.args.lora_load)

    def owns(self, name: str) -> bool:
        tables = self.args.lora_modules_to_save if self.is_on() else None
        return targets.is_adapter_weight(name) or name in map(TABLES.get, tables or ())

    def adapt(self) -> None:
        command = self.command
        args = self.args
        if args.lora_load and command.may_read(args.lora_load):
            from megatron_ext.features.lora.loading import set_flags
            from megatron_ext.features.lora.peft_adapter import PeftAdapter

            with collecting(command.problems):
                self.peft = PeftAdapter(Path(args.lora_load))
                set_flags(command, self.peft)
        elif not args.lora_rank:
            command.notices.append(
                f"{command.spell('lora_load')} is not read, so a rank of {_USUAL_RANK} stands in "
                "for the adapter's. --lora-rank gives the real one."
            )
        if not args.lora_rank:  # The other flags can still be judged as those of a LoRA run.
            command.override("lora_rank", _USUAL_RANK, "--lora-load", is_implied=True)
        if args.lora_alpha is None:
            args.lora_alpha = 2.0 * args.lora_rank

    def problems(self) -> Iterator[str]:
        args = self.args
        yield from self.command.refusing(_UNSUPPORTED, "--lora-rank")
        if not (args.load or args.pretrained_checkpoint):
            yield "--lora-rank needs a model to adapt: give --pretrained-checkpoint."
        yield from targets.target_problems(self.command)
        if not args.skip_train:
            self.command.notices.extend(targets.target_notices(args))

    def open_files(self, inputs: Inputs) -> Iterator[str]:
        yield from super().open_files(inputs)
        if self.peft and inputs.checkpoint:
            yield from self._meet(self.peft, inputs.checkpoint)

    def _meet(self, peft: PeftAdapter, loaded: Checkpoint) -> Iterator[str]:
        """Hold the adapter of --lora-load against the checkpoint and the flags."""
        from megatron_ext.features.lora import loading

        command, args = self.command, self.args
        if stored := self.describe(loaded.args):
            if not loaded.is_resumed:
                yield f"--lora-load and {loaded.folder} both have adapters. Keep one."
            command.inherit("lora_dropout", stored["lora_dropout"])
            self.peft = None
            return
        yield from loading.misfits(peft, args)
        notices = list(loading.notices(peft, args))
        dropout = peft.config.dropout
        if dropout != args.lora_dropout and command.user_wrote("lora_dropout"):
            notices.append(f"{command.spell('lora_dropout')} replaces its lora_dropout {dropout}.")
        elif dropout != args.lora_dropout:
            command.override("lora_dropout", dropout, CONFIG)
            notices.append(f"its lora_dropout of {dropout} applies. --lora-dropout sets another.")
        command.notices += [f"--lora-load {peft.folder}: {notice}" for notice in notices]

    def model_hooks(self) -> list[ModelHook]:
        return [self._attach, *super().model_hooks()]

    def _attach(self, model: Any) -> None:
        args = self.args
        settings = LoRASettings(
            args.lora_rank, args.lora_alpha, args.lora_dropout, args.lora_targets, args.seed
        )
        attaching.attach_adapters(model, settings)

    def describe(self, args: Namespace | None) -> dict[str, Any]:
        values = super().describe(args)
        if values:
            values["lora_targets"] = [t for t in TARGETS if t in values["lora_targets"]]
            tables = values.get("lora_modules_to_save") or ()  # Older checkpoints lack it.
            values["lora_modules_to_save"] = [each for each in TABLES if each in tables] or None
        return values

    def before_load(self, load: Load) -> None:
        if not has_adapters(self.command, load.checkpoint.args):
            # What is trained in full starts from the base's values.
            load.options |= only(lambda name: not targets.is_adapter_weight(name))

    def after_load(self, load: Load) -> None:
        if self.peft is None:
            return
        from megatron_ext.features.lora import loading

        loading.load_matrices(load.models, self.peft)
        if self.peft.tables:
            loading.load_tables(load.models, self.peft)
        if load.optimizer is not None:
            load.optimizer.reload_model_params()
        self.peft = None

    def for_inference(self, model: LanguageModel) -> None:
        attaching.merge_adapters(model.gpt)

    def for_export(self, export: Export) -> None:
        from megatron_ext.features.lora.export import Merged
        from megatron_ext.features.lora.peft_export import write_peft_adapter

        if self.args.adapter and self.args.verify:
            raise UsageError(
                "--verify needs a whole model. Leave --adapter out to check the merge."
            )
        base = find_base(export.model, self.args.base_checkpoint)
        if base is None and self.args.adapter:
            raise UsageError(f"--adapter: {export.step} was not trained with --lora-rank.")
        if base is None or not self.describe(export.model):
            return
        merged = Merged(base, export.weights, export.model)
        export.weights = merged
        export.step = base
        if self.args.adapter:
            export.write_instead = functools.partial(write_peft_adapter, merged, export.model, base)

    def shrink(self, toy: Toy) -> None:
        toy.start_from_a_base()
