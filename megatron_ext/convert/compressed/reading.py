"""A quantized model's files, read as plain fp32 weights, and what it does to its inputs."""

import dataclasses
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from megatron_ext.convert.compressed.quantizer import Quantizer
from megatron_ext.convert.compressed.scheme import Scheme, unpack
from megatron_ext.convert.hf_files import SafetensorsReader
from megatron_ext.convert.tensor_map import Link
from megatron_ext.errors import UsageError
from megatron_ext.files.versions import require_known_version

_VERSION = 1


@dataclass(frozen=True)
class InputRounding:
    """An import stores it in its arguments, as `input_rounding`."""

    quantizer: Quantizer
    scales: dict[str, float | None]
    """For each quantized linear, by Megatron's name. Dynamic ones have none."""

    def record(self) -> dict[str, Any]:
        return {"version": _VERSION} | dataclasses.asdict(self)

    @classmethod
    def of(cls, args: Namespace) -> Self:
        record = args.input_rounding
        require_known_version(record["version"], _VERSION, "this quantized checkpoint")
        return cls(Quantizer(**record["quantizer"]), record["scales"])


class DequantizingReader(SafetensorsReader):
    """In fp32, which holds the product of a code and its scale as the loaders compute it."""

    def __init__(self, folder: Path, scheme: Scheme) -> None:
        super().__init__(folder)
        self.scheme = scheme
        self.is_static = scheme.inputs is not None and not scheme.inputs.dynamic
        scales = (name for name in self.shapes if name.endswith(".weight_scale"))
        self.linears = {name.removesuffix(".weight_scale") for name in scales}
        for linear in self.linears:
            self._list_as_plain(linear)

    def _list_as_plain(self, linear: str) -> None:
        parts = ["weight_scale"]
        if self.is_static:
            parts.append("input_scale")
        if self._is_packed(linear):
            parts += ["weight_packed", "weight_shape"]
        for part in parts:
            if self.shapes.pop(f"{linear}.{part}", None) is None:
                raise UsageError(f"the quantized {linear} lacks its {part}.")
        if self._is_packed(linear):
            self.shapes[f"{linear}.weight"] = tuple(self.stored(f"{linear}.weight_shape").tolist())
        self.quantized.discard(f"{linear}.weight")

    def _is_packed(self, linear: str) -> bool:
        return f"{linear}.weight_packed" in self.paths

    def __getitem__(self, name: str) -> Tensor:
        linear = name.removesuffix(".weight")
        if linear not in self.linears:
            return self.stored(name).float()
        quantizer = self.scheme.weights
        if self._is_packed(linear):
            words = self.stored(f"{linear}.weight_packed")
            codes = unpack(words, quantizer.num_bits, self.shapes[name][1])
        else:
            codes = self.stored(name)
        scales = self.stored(f"{linear}.weight_scale").float()
        try:
            return quantizer.decode(codes, scales)
        except RuntimeError as error:
            raise UsageError(f"the scales of {linear} do not fit its weight: {error}") from error

    def input_rounding(self, plan: Iterable[Link]) -> InputRounding | None:
        if self.scheme.inputs is None:
            return None
        scales: dict[str, float | None] = {}
        for link in plan:
            parts = {name.removesuffix(".weight") for name in link.names}
            if not parts & self.linears:
                continue
            if not parts <= self.linears or ".linear_" not in link.key:
                raise UsageError(
                    f"{min(parts & self.linears)} cannot have its input quantized by itself."
                )
            # A fused linear has one input, and like vLLM we take its parts' largest scale.
            own = (float(self.stored(f"{part}.input_scale")) for part in parts)
            scales[link.module.name] = max(own) if self.is_static else None
        return InputRounding(self.scheme.inputs, scales)
