"""From the flags of quantize and a model's shape to what happens to each of its linears."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import flag_of
from megatron_ext.convert.compressed.quantizer import Quantizer
from megatron_ext.convert.compressed.scheme import Scheme
from megatron_ext.convert.exporting import Exporter
from megatron_ext.errors import UsageError
from megatron_ext.features.quantization.clamps import bounds_of
from megatron_ext.features.quantization.linears import KINDS, kind_of
from megatron_ext.features.quantization.options import SchemeOptions
from megatron_ext.rules.variants import variants_of

# The type of the numbers, the weights' bits, and whether inputs are quantized too.
_SCHEMES: dict[str | None, tuple[Any, int, bool]] = {
    "w8a8": ("int", 8, True),
    "w8a16": ("int", 8, False),
    "w4a16": ("int", 4, False),
    "fp8": ("float", 8, True),
}
_GROUP_SIZES = (128, 64, 32)
_FOR_VLLMS_EXPERTS = (
    ("int", "channel", "token"),
    ("float", "channel", "token"),
    ("float", "tensor", "tensor"),
)
_SKIP = re.compile(rf"([0-9]{{1,6}})(?::({'|'.join(KINDS)}))?")
_IN_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")


@dataclass(frozen=True)
class Recipe:
    scheme: Scheme
    kinds: dict[str, str]
    """The linears to quantize, by name."""
    bounds: dict[str, float]
    """The clamps that the model has on its inputs, by kind."""

    @classmethod
    def of(cls, options: SchemeOptions, exporter: Exporter) -> Self:
        if exporter.family.transposed:
            raise UsageError(
                f"this model exports as {exporter.family.model_type}, whose layers are Conv1D "
                "modules. vLLM and transformers quantize only Linear ones."
            )
        if exporter.family.packings:
            raise UsageError(f"quantize does not know the layers of {exporter.family.model_type}.")
        # The others are added to a whole model, and this one has a layer at a time.
        if variants := variants_of(exporter.export.model).keys() - {"latent_yarn_beta_fast"}:
            flags = ", ".join(map(flag_of, sorted(variants)))
            raise UsageError(f"quantize does not support this model's {flags}.")
        kinds = _chosen(options, exporter)
        widths = {link.module.columns or 0 for link in exporter.plan if link.module.name in kinds}
        bounds = bounds_of(exporter.export.model, "input")
        inputs = _of_inputs(options, bounds)
        has_experts = any(".experts." in name for name in kinds)
        is_fp8_per_tensor = inputs and (inputs.type, inputs.strategy) == ("float", "tensor")
        usual = "tensor" if has_experts and is_fp8_per_tensor else "channel"  # As vLLM needs them.
        return cls(Scheme(_of_weights(options, widths, usual), inputs), kinds, bounds)

    @property
    def is_static(self) -> bool:
        return self.scheme.inputs is not None and not self.scheme.inputs.dynamic

    @property
    def unbounded(self) -> list[str]:
        """The kinds that are quantized, and whose ranges only calibration can tell."""
        return [kind for kind in KINDS if kind in self.kinds.values() and kind not in self.bounds]

    def notices(self, exporter: Exporter) -> Iterator[str]:
        weights, inputs = self.scheme.weights, self.scheme.inputs
        if self.bounds and not (self.is_static and self._keeps_every_clamp(exporter)):
            yield (
                f"WARNING: the model was trained with clamps on the inputs of "
                f"{', '.join(self.bounds)}. A linear keeps its clamp only if it gets a static "
                "scale, and here some do not."
            )
        is_per_tensor = inputs is not None and inputs.dynamic and inputs.strategy == "tensor"
        if is_per_tensor:
            yield "with --activation-scales tensor, a token's result depends on its whole batch."
        lacks_kernel = weights.strategy == ("group" if inputs else "tensor")
        if lacks_kernel or (is_per_tensor and weights.type == "int"):
            yield "vLLM has no kernel for these scales. transformers runs them."
        yield from self._limits_with_experts(exporter)

    def _limits_with_experts(self, exporter: Exporter) -> Iterator[str]:
        """Both loaders fuse a layer's experts, and do not treat them as linears."""
        experts = [each for each in _linears(exporter) if ".experts." in each[0]]
        chosen = {(layer, kind) for name, layer, kind in experts if name in self.kinds}
        has_all = all(name in self.kinds for name, _, _ in experts)
        if experts and self.scheme.weights.type == "int" and not (self.scheme.packs and has_all):
            yield (
                "transformers will not load this. With experts it takes only fp8, or else w8a16 "
                "or w4a16 with no expert left out."
            )
        elif chosen and self.scheme.inputs:
            yield "transformers quantizes the experts' weights, but not their inputs."
        if chosen and self.scheme.inputs and self._scales not in _FOR_VLLMS_EXPERTS:
            yield (
                "vLLM runs experts only with scales for each channel and token, or in fp8 with "
                "--weight-scales tensor and static ones."
            )
        if len(chosen) != 2 * len({layer for layer, _ in chosen}):
            yield "vLLM needs a layer's experts to have both fc1 and fc2 quantized, or neither."

    @property
    def _scales(self) -> tuple[str, str, str | None]:
        weights, inputs = self.scheme.weights, self.scheme.inputs
        return weights.type, weights.strategy, inputs.strategy if inputs else None

    def _keeps_every_clamp(self, exporter: Exporter) -> bool:
        clamped = (name for name, _, kind in _linears(exporter) if kind in self.bounds)
        return all(name in self.kinds for name in clamped)


def flag_problems(command: Command, options: SchemeOptions) -> Iterator[str]:
    """What is wrong for any model."""
    if options.scheme is None:
        yield f"missing --scheme. Choose from {', '.join(map(str, _SCHEMES))}."
    elif options.activation_scales and not _SCHEMES[options.scheme][2]:
        yield f"{command.spell('scheme')} quantizes no activations. Leave --activation-scales out."
    if options.group_size and options.weight_scales not in (None, "group"):
        yield f"--group-size needs --weight-scales group, not {options.weight_scales}."
    for word in _skip_words(options):
        if not _SKIP.fullmatch(word):
            yield (
                f"--skip-layers {word}: give a layer's number, such as 11, or add one of "
                f"{', '.join(KINDS)}, as in 11:fc2."
            )


def _skip_words(options: SchemeOptions) -> list[str]:
    return " ".join(options.skip_layers or []).replace(",", " ").lower().split()


def _linears(exporter: Exporter) -> Iterator[tuple[str, int, str]]:
    """The name, layer and kind of each. MTP depths are not among them."""
    for name in dict.fromkeys(link.module.name for link in exporter.plan):
        match = _IN_LAYER.fullmatch(name)
        if match and (kind := kind_of(match[2])):
            yield name, int(match[1]), kind


def _chosen(options: SchemeOptions, exporter: Exporter) -> dict[str, str]:
    layers = exporter.export.model.num_layers
    skipped = set()
    for word in _skip_words(options):
        number, _, kind = word.partition(":")
        if int(number) >= layers:
            raise UsageError(f"--skip-layers {word}: the model's layers are 0 to {layers - 1}.")
        skipped |= {(int(number), each) for each in ([kind] if kind else KINDS)}
    kinds = {
        name: kind
        for name, layer, kind in _linears(exporter)
        if kind in options.linears and (layer, kind) not in skipped
    }
    if not kinds:
        raise UsageError("--linears and --skip-layers leave nothing to quantize.")
    return kinds


def _of_weights(options: SchemeOptions, widths: set[int], usual: str) -> Quantizer:
    number, bits, _ = _SCHEMES[options.scheme]
    has_groups = options.group_size or bits == 4
    strategy = options.weight_scales or ("group" if has_groups else usual)
    if strategy != "group":
        return Quantizer(number, bits, strategy)
    sizes = [options.group_size] if options.group_size else _GROUP_SIZES
    for size in sizes:
        if not any(width % size for width in widths):
            return Quantizer(number, bits, strategy, group_size=size)
    listed = ", ".join(map(str, sorted(widths)))
    raise UsageError(
        f"groups of {sizes[-1]} do not fit the linears' inputs, which are {listed} wide. Give a "
        "--group-size that divides them all, or --weight-scales channel."
    )


def _of_inputs(options: SchemeOptions, bounds: dict[str, float]) -> Quantizer | None:
    number, _, has_inputs = _SCHEMES[options.scheme]
    if not has_inputs:
        return None
    scales = options.activation_scales or ("static" if bounds else "token")
    strategy = "token" if scales == "token" else "tensor"
    return Quantizer(number, 8, strategy, dynamic=scales != "static")
