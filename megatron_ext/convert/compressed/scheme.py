"""A model's `quantization_config`, and the tensors that stand for each of its linears."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.convert.compressed.quantizer import Quantizer
from megatron_ext.errors import UsageError

KEY = "quantization_config"

_METHOD = "compressed-tensors"
_PACKED = "pack-quantized"
_FORMATS = (_PACKED, "int-quantized", "float-quantized", "naive-quantized")
_NUMBERS = (("int", 8), ("int", 4), ("float", 8))
# For each strategy: whether it is dynamic.
_OF_WEIGHTS = (("channel", False), ("group", False), ("tensor", False))
_OF_INPUTS = (("token", True), ("tensor", True), ("tensor", False))
_OTHER_PARTS = ("kv_cache_scheme", "sparsity_config", "transform_config")


@dataclass(frozen=True)
class Scheme:
    weights: Quantizer
    inputs: Quantizer | None

    @property
    def packs(self) -> bool:
        """vLLM's kernels for 16-bit inputs read their integers from int32 words."""
        return self.weights.type == "int" and self.inputs is None

    def config(self, ignored: list[str]) -> dict[str, Any]:
        """`ignored` names the linears that are not quantized."""
        group = {
            "targets": ["Linear"],
            "weights": _as_config(self.weights),
            "input_activations": self.inputs and _as_config(self.inputs),
        }
        return {
            "quant_method": _METHOD,
            "format": _PACKED if self.packs else f"{self.weights.type}-quantized",
            "quantization_status": "compressed",
            "ignore": ignored,
            "config_groups": {"group_0": group},
        }

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self | None:
        """That of a whole config.json, if its model is quantized."""
        section = config.get(KEY)
        if section is None:
            return None
        try:
            return cls._parse(section)
        except (AttributeError, KeyError, TypeError) as error:
            raise UsageError(f"config.json has a malformed {KEY}: {error!r}.") from error

    @classmethod
    def _parse(cls, section: Mapping[str, Any]) -> Self:
        if section.get("quant_method") != _METHOD:
            raise _refusal(f"quant_method = {section.get('quant_method')!r}")
        if section["format"] not in _FORMATS:
            raise _refusal(f"format = {section['format']!r}")
        if len(section["config_groups"]) != 1:
            raise _refusal("several config_groups")
        (group,) = section["config_groups"].values()
        if part := next(filter(section.get, _OTHER_PARTS), None):
            raise _refusal(f"a {part}")
        if group.get("output_activations"):
            raise _refusal("output_activations")
        inputs = group.get("input_activations")
        return cls(
            _from_config(group["weights"], _OF_WEIGHTS),
            inputs and _from_config(inputs, _OF_INPUTS),
        )

    def stored_weight(self, codes: Tensor) -> dict[str, Tensor]:
        """By the last part of each tensor's name."""
        if not self.packs:
            return {"weight": codes}
        packed = pack(codes, self.weights.num_bits)
        return {"weight_packed": packed, "weight_shape": torch.tensor(codes.shape)}


def _refusal(what: str) -> UsageError:
    return UsageError(f"config.json has a {KEY} with {what}, which is not read. Dequantize it.")


def _as_config(quantizer: Quantizer) -> dict[str, Any]:
    return dataclasses.asdict(quantizer) | {"symmetric": True}


def _from_config(values: Mapping[str, Any], known: tuple[tuple[str, bool], ...]) -> Quantizer:
    strategy = values["strategy"]
    group_size = values["group_size"] if strategy == "group" else None
    dynamic = values.get("dynamic", False)
    quantizer = Quantizer(values["type"], values["num_bits"], strategy, dynamic, group_size)
    if not values.get("symmetric", True):
        raise _refusal("zero points")
    if (quantizer.type, quantizer.num_bits) not in _NUMBERS:
        raise _refusal(f"{quantizer.type} numbers of {quantizer.num_bits} bits")
    if (strategy, dynamic) not in known:
        raise _refusal(f"strategy = {strategy!r} and dynamic = {dynamic!r}")
    return quantizer


def pack(codes: Tensor, bits: int) -> Tensor:
    """Each row's integers, counted from the lowest, fill its words from their low end."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    unsigned = F.pad(codes.int() + 2 ** (bits - 1), (0, -codes.shape[1] % len(shifts)))
    return (unsigned.unflatten(1, (-1, len(shifts))) << shifts).sum(dim=2, dtype=torch.int32)


def unpack(words: Tensor, bits: int, columns: int) -> Tensor:
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    unsigned = (words[:, :, None] >> shifts) & (2**bits - 1)
    return (unsigned.flatten(1)[:, :columns] - 2 ** (bits - 1)).to(torch.int8)
