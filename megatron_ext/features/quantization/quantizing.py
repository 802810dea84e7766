"""The one pass of quantize: each layer is calibrated, smoothed, rounded, tried and written."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_ext.convert.exporting import Exporter, converted
from megatron_ext.convert.tensor_map import Link
from megatron_ext.errors import UsageError
from megatron_ext.features.quantization.calibration import Statistics
from megatron_ext.features.quantization.clamps import clamped
from megatron_ext.features.quantization.inputs import round_input
from megatron_ext.features.quantization.layerwise import LayerwiseModel, Window
from megatron_ext.features.quantization.linears import linears_of
from megatron_ext.features.quantization.recipe import Recipe
from megatron_ext.features.quantization.report import Report
from megatron_ext.features.quantization.smoothing import smooth

Named = Iterator[tuple[str, Tensor]]

_COMPARED_WINDOWS = 4  # Each costs three products for one.
_OUTER = ("embedding.", "decoder.final_layernorm.", "output_layer.")
_EXPERT = re.compile(r"experts\.\d+")


@dataclass
class Texts:
    length: int
    """Of a window."""
    calibration: np.ndarray
    """Empty if the statistics are known, or not needed."""
    scored: np.ndarray


@dataclass
class Quantizing:
    exporter: Exporter
    model: LayerwiseModel
    recipe: Recipe
    statistics: Statistics | None
    alpha: float | None
    report: Report = field(default_factory=Report)

    def ignored(self) -> list[str]:
        """The Hugging Face linears that stay as they are."""
        names = [
            name.removesuffix(".weight")
            for link in self.exporter.plan
            if link.columns and not link.module.is_vocabulary and not self._is_quantized(link)
            for name in link.names
        ]
        heads = [name.removesuffix(".weight") for name in self.exporter.copies if "head" in name]
        return list(dict.fromkeys(["lm_head", *heads, *names]))

    @torch.no_grad()
    def tensors(self, texts: Texts, advance: Callable[[int], None]) -> Named:
        """Those of the files. The report is complete after the last."""
        model = self.model
        samples = model.embed(self._tables(), texts.calibration, texts.length)
        before = model.embed(self._tables(), texts.scored, texts.length)
        after = model.embed(self._tables(narrow=True), texts.scored, texts.length)
        for layer in model.layers:
            yield from self._layer(layer, samples, before, after)
            advance(1)
        self.report.before = model.score(self._tables(), before)
        self.report.after = model.score(self._tables(narrow=True), after)
        for link in self.exporter.plan:
            if not link.key.startswith("decoder.layers."):
                yield from link.split(self._narrowed(link.key)).items()
        for name, key in self.exporter.copies.items():
            yield name, self._narrowed(key)[: self.exporter.vocabulary]

    def _tables(self, narrow: bool = False) -> dict[str, Tensor]:
        read = self._narrowed if narrow else self.exporter.export.weights.__getitem__
        return {
            link.key: read(link.key) for link in self.exporter.plan if link.key.startswith(_OUTER)
        }

    def _narrowed(self, key: str) -> Tensor:
        return converted(self.exporter.export.weights[key], self.exporter.dtype, key)

    def _is_quantized(self, link: Link) -> bool:
        return bool(link.columns) and link.module.name in self.recipe.kinds

    def _layer(
        self, layer: Any, samples: list[Window], before: list[Window], after: list[Window]
    ) -> Named:
        index = layer.layer_number - 1
        prefix = f"decoder.layers.{index}."
        links = [link for link in self.exporter.plan if link.key.startswith(prefix)]
        weights = {link.key: self.exporter.export.weights[link.key].float() for link in links}
        if broken := next((key for key in weights if not weights[key].isfinite().all()), None):
            raise UsageError(f"{broken} is not finite. Did the model's run diverge?")
        self._run_original(layer, weights, samples, before)

        known = self.statistics.ranges if self.statistics else {}
        ranges = {name: known[name] for name in known if name.startswith(prefix)}
        if self.alpha is not None:
            # A clamp holds for its input as the model was trained.
            kinds = self.recipe.kinds
            wanted = {name for name in ranges if kinds.get(name) in self.recipe.unbounded}
            model = self.exporter.export.model
            smooth(model, prefix, weights, ranges, wanted, self.alpha, self.exporter.dtype)
        input_scales = self._input_scales(prefix, ranges)

        rounded = {}
        for link in links:
            weight = weights[link.key]
            if self._is_quantized(link):
                rounded[link.key], files = self._quantized(link, weight, input_scales)
                if not after:
                    kind = self.recipe.kinds[link.module.name]
                    self.report.add(index, kind, rounded[link.key], weight)
            else:
                rounded[link.key] = converted(weight, self.exporter.dtype, link.key)
                files = link.split(rounded[link.key])
            yield from files.items()
        self._run_rounded(layer, rounded, weights, input_scales, after)

    def _run_original(
        self, layer: Any, weights: dict[str, Tensor], samples: list[Window], scored: list[Window]
    ) -> None:
        with ExitStack() as hooks:
            for linear in linears_of(layer):
                if bound := self.recipe.bounds.get(linear.kind):
                    for handle in linear.hook_input(functools.partial(clamped, bound)):
                        hooks.enter_context(handle)
            self.model.advance(layer, weights, scored)
            if self.statistics and samples:
                tokens = sum(len(window.labels) for window in samples)
                with self.statistics.measuring(layer, tokens):
                    self.model.advance(layer, weights, samples)

    def _run_rounded(
        self,
        layer: Any,
        rounded: dict[str, Tensor],
        exact: dict[str, Tensor],
        input_scales: dict[str, Tensor],
        scored: list[Window],
    ) -> None:
        linears = [linear for linear in linears_of(layer) if linear.name in self.recipe.kinds]
        quantizer = self.recipe.scheme.inputs
        with ExitStack() as hooks, ExitStack() as comparisons:
            index, bounds = layer.layer_number - 1, self.recipe.bounds
            comparisons.enter_context(self.report.comparing(index, linears, exact, bounds))
            for linear in linears if quantizer else ():
                assert quantizer
                scale = float(input_scales[linear.name]) if input_scales else None
                for handle in round_input(linear, quantizer, scale):
                    hooks.enter_context(handle)
            self.model.advance(layer, rounded, scored[:_COMPARED_WINDOWS])
            comparisons.close()
            self.model.advance(layer, rounded, scored[_COMPARED_WINDOWS:])

    def _input_scales(self, prefix: str, ranges: dict[str, Tensor]) -> dict[str, Tensor]:
        """The static ones. A layer's experts share theirs, as vLLM would make them."""
        recipe = self.recipe
        if not (recipe.is_static and recipe.scheme.inputs):
            return {}
        names = [name for name in recipe.kinds if name.startswith(prefix)]
        largest: dict[str, float] = defaultdict(float)
        for name in names:
            own = recipe.bounds.get(recipe.kinds[name]) or float(ranges[name].max())
            shared = _EXPERT.sub("", name)
            largest[shared] = max(largest[shared], own)
        shared_ranges = {name: torch.tensor([largest[_EXPERT.sub("", name)]]) for name in names}
        dtype = self.exporter.dtype
        return {name: recipe.scheme.inputs.scales(shared_ranges[name], dtype) for name in names}

    def _quantized(
        self, link: Link, weight: Tensor, input_scales: dict[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The weight as it will be read back, and its tensors in the files.

        The parts of a fused linear are rounded as one, so vLLM can fuse them again as they are.
        """
        scheme = self.recipe.scheme
        quantizer = scheme.weights
        scales = quantizer.scales(quantizer.ranges(weight), self.exporter.dtype)
        codes = quantizer.encode(weight, scales.float())
        is_shared = quantizer.strategy == "tensor"
        own_scales = (
            {name: scales.clone() for name in link.names} if is_shared else link.split(scales)
        )
        files: dict[str, Tensor] = {}
        for name, own_codes in link.split(codes).items():
            parts = scheme.stored_weight(own_codes) | {"weight_scale": own_scales[name]}
            if input_scales:
                parts["input_scale"] = input_scales[link.module.name].clone()
            linear = name.removesuffix(".weight")
            files |= {f"{linear}.{part}": tensor for part, tensor in parts.items()}
        return quantizer.decode(codes, scales.float()), files
