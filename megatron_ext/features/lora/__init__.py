"""LoRA: train low-rank adapters on a frozen model, and save only those."""

from __future__ import annotations

import functools
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from megatron_ext.arguments.exclusive import FSDP
from megatron_ext.arguments.options import InToy, Options, Role, Use, option
from megatron_ext.checkpoints.frozen_base import find_base
from megatron_ext.checkpoints.loading import Load
from megatron_ext.errors import UsageError, collecting
from megatron_ext.feature import ModelHook
from megatron_ext.features.lora import adapters, peft
from megatron_ext.job.inputs import Inputs
from megatron_ext.toolkit.adapters import AdapterFeature

if TYPE_CHECKING:
    from megatron_ext.convert.exporting import Export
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
        list(adapters.TARGETS), needs="lora_rank", checkpoint=Role.SHAPE, choices=adapters.TARGETS
    )
    """The linears to adapt. fc1 and fc2 are those of dense MLPs, not of experts."""

    lora_load: str | None = option(None, toy=InToy.DROPPED)
    """The folder of a PEFT adapter to start from. It sets the rank, alpha and targets."""

    adapter: bool = option(False, uses=(Use.EXPORT,))
    """Write a LoRA checkpoint as a PEFT adapter, instead of merging it into its base."""


_UNSUPPORTED = f"""
    {FSDP} retro_add_retriever freeze_all_layers freeze_base_model_for_mtp attention_output_gate
    use_transformer_engine_op_fuser use_grouped_gemm_for_dense_mlp fp8_param_gather
    experimental_attention_variant moe_use_upcycling ckpt_format non_persistent_ckpt_type
"""
_USUAL_RANK = 8


class LoRA(AdapterFeature):
    name = "LoRA"
    options = LoRAOptions
    switch = "lora_rank"
    has_own_activations = True

    def is_on(self) -> bool:
        return bool(self.args.lora_rank or self.args.lora_load)

    def owns(self, name: str) -> bool:
        return adapters.is_adapter_weight(name)

    def adapt(self) -> None:
        command = self.command
        args = self.args
        if args.lora_load and command.may_read(args.lora_load):
            with collecting(command.problems):
                peft.apply_peft_config(command)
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
        targets = set(args.lora_targets)
        yield from self.command.refusing(_UNSUPPORTED, "--lora-rank")
        if not (args.load or args.pretrained_checkpoint):
            yield "--lora-rank needs a model to adapt: give --pretrained-checkpoint."
        if targets & {"q", "k", "v"}:
            ranks = args.tensor_model_parallel_size
            groups = (
                args.num_query_groups if args.group_query_attention else args.num_attention_heads
            )
            if args.multi_latent_attention:
                yield "latent attention has no q, k or v to adapt. Use --lora-targets o fc1 fc2."
            elif groups and groups < ranks:
                yield "LoRA on q, k or v needs a query group for each tensor-parallel rank."
        if targets <= {"fc1", "fc2"} and not _has_dense_layers(args):
            flag = self.command.spell("lora_targets")
            yield f"{flag}: all MLPs are experts, which get no adapters."

    def open_files(self, inputs: Inputs) -> Iterator[str]:
        yield from super().open_files(inputs)
        loaded = inputs.checkpoint
        starts_with_adapters = loaded and not loaded.is_resumed and self.describe(loaded.args)
        if loaded and starts_with_adapters and self.args.lora_load:
            yield f"--lora-load and {loaded.folder} both have adapters. Keep one."

    def model_hooks(self) -> list[ModelHook]:
        args = self.args
        settings = adapters.LoRASettings(
            args.lora_rank, args.lora_alpha, args.lora_dropout, args.lora_targets, args.seed
        )
        attach = functools.partial(adapters.attach_adapters, settings=settings)
        return [attach, *super().model_hooks()]

    def describe(self, args: Namespace | None) -> dict[str, Any]:
        values = super().describe(args)
        if values:
            values["lora_targets"] = [t for t in adapters.TARGETS if t in values["lora_targets"]]
        return values

    def before_load(self, load: Load) -> None:
        super().before_load(load)
        args = self.args
        if args.lora_load and not self.describe(load.checkpoint.args):
            peft.load_peft_adapter(load.models, args.lora_load, args.lora_rank, args.num_layers)

    def for_inference(self, model: LanguageModel) -> None:
        adapters.merge_adapters(model.gpt)

    def for_export(self, export: Export) -> None:
        from megatron_ext.features.lora.export import Merged, write_peft_adapter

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
            export.write_instead = functools.partial(write_peft_adapter, merged, export.model)

    def shrink(self, toy: Toy) -> None:
        toy.start_from_a_base()


def _has_dense_layers(args: Namespace) -> bool:
    pattern = args.moe_layer_freq
    if not args.num_experts:
        return True
    return 0 in pattern if isinstance(pattern, list) else pattern > 1
