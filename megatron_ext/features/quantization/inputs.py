"""Running a quantized model: its import has the rounded weights, and this rounds the inputs."""

from __future__ import annotations

import functools
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from megatron_ext.feature import Feature
from megatron_ext.features.quantization.linears import Linear, linears_of, unweighted

if TYPE_CHECKING:
    from megatron_ext.convert.compressed.quantizer import Quantizer
    from megatron_ext.convert.exporting import Export
    from megatron_ext.inference.model import LanguageModel


class QuantizedInputs(Feature):
    """It is on for any command that restores the arguments of such an import."""

    name = "quantized models"
    imported: Namespace | None = None
    """Its arguments, if it rounds its inputs."""
    has_rounded_weights = False

    def is_on(self) -> bool:
        return self.imported is not None or (self.has_rounded_weights and self.args.skip_train)

    def restore(self, stored: Namespace) -> None:
        self.has_rounded_weights = '"compressed-tensors"' in getattr(stored, "hf_origin", "")
        if hasattr(stored, "input_rounding"):
            self.imported = stored
            if not self.command.given("transformer_impl"):
                self.command.override("transformer_impl", "torch", self.name, is_implied=True)

    def problems(self) -> Iterator[str]:
        if self.imported is None:
            return
        if self.command.reads_data or not self.args.skip_train:
            yield (
                "this model quantizes its activations, so it can be evaluated but not trained. "
                "Train the model that it was made from. Or take its weights alone, with "
                "import-hf and then export-hf."
            )
        elif self.args.transformer_impl == "transformer_engine":
            yield "a model with quantized activations needs --transformer-impl torch."

    def set_up_process(self, stack: ExitStack) -> None:
        """Rounding magnifies a product's last bit, so a CPU multiplies as transformers does."""
        if self.args.params_dtype == torch.float32:
            stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
            torch.backends.mkldnn.enabled = False  # type: ignore[assignment]

    def for_inference(self, model: LanguageModel) -> None:
        from megatron_ext.convert.compressed.reading import InputRounding

        if self.imported is None:
            return
        rounding = InputRounding.of(self.imported)
        for layer in model.gpt.decoder.layers:
            for linear in linears_of(layer):
                if linear.name in rounding.scales:
                    round_input(linear, rounding.quantizer, rounding.scales[linear.name])

    def for_export(self, export: Export) -> None:
        if hasattr(export.model, "input_rounding"):
            export.caveats.append(
                "the export has the rounded weights, and quantizes no activation."
            )


def round_input(linear: Linear, quantizer: Quantizer, scale: float | None) -> list[RemovableHandle]:
    """Without a `scale`, each call finds its own."""
    has_split_input = linear.kind in ("out", "fc2") and linear.module.tp_group.size() > 1
    group = linear.module.tp_group if has_split_input else None
    return linear.hook_input(functools.partial(_rounded, quantizer, scale, group))


def _rounded(
    quantizer: Quantizer,
    scale: float | None,
    group: dist.ProcessGroup | None,
    hidden: Tensor,
    routed: Tensor | None,
) -> Tensor:
    if not hidden.numel():  # An expert that got no token.
        return hidden
    values = unweighted(hidden, routed)
    if scale is None:
        ranges = quantizer.ranges(values)
        if group is not None:  # A token's scale is the same in any layout.
            dist.all_reduce(ranges, dist.ReduceOp.MAX, group)
        scales = quantizer.scales(ranges)
    else:
        scales = values.new_full((1,), scale)
    values = quantizer.decode(quantizer.encode(values, scales), scales)
    return values if routed is None else (values * routed).to(hidden.dtype)
