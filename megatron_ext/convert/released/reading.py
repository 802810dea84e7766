"""A released model's files, read as the plain weights of its text model, one at a time."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from megatron_ext.convert.compressed.scheme import KEY
from megatron_ext.convert.hf_files import SafetensorsReader
from megatron_ext.convert.mapping.rules import Values, refusal
from megatron_ext.convert.origin import Origin
from megatron_ext.convert.released.formats import quantization_method
from megatron_ext.errors import UsageError

_TEXT_MODEL = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_VISION = re.compile(r"(?:model\.)?(?:visual|vision_tower|multi_modal_projector)\.")
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # By the three bits after the sign.
_EXPONENT_BIAS = 127


class ReleasedReader(SafetensorsReader):
    def __init__(self, folder: Path, config: Values) -> None:
        super().__init__(folder)
        self.dtype = getattr(torch, Origin(config).dtype or "bfloat16")
        self.method = quantization_method(config)
        self.scaled: set[str] = set()
        """The weights that are dequantized."""
        if self.method == "fp8":
            self._list_fp8(config[KEY].get("weight_block_size"))
        elif self.method == "mxfp4":
            self._list_mxfp4()
        self.has_vision = any(map(_VISION.match, self.shapes))
        texts = (name for name in self.shapes if not _VISION.match(name))
        self.in_files = {_TEXT_MODEL.sub("", name): name for name in texts}
        self.quantized = {_TEXT_MODEL.sub("", name) for name in self.quantized - self.scaled}
        self.shapes = {name: self.shapes[stored] for name, stored in self.in_files.items()}

    def notices(self) -> Iterator[str]:
        if self.has_vision:
            yield "this is a multimodal model. Only its text model is imported."
        if self.scaled:
            dtype = str(self.dtype).removeprefix("torch.")
            yield f"{len(self.scaled):,} weights in {self.method} become {dtype}."

    def _list_fp8(self, block: object) -> None:
        if not (
            isinstance(block, list) and [type(n) is int and n > 0 for n in block] == [True] * 2
        ):
            raise refusal("weight_block_size", block, "only FP8 in blocks is read")
        self.block = block
        for scales in [name for name in self.shapes if name.endswith("_scale_inv")]:
            name = scales.removesuffix("_scale_inv")
            shape = self.shapes.get(name, ())
            grid = (math.ceil(n / size) for n, size in zip(shape[-2:], block, strict=False))
            if len(shape) < 2 or self.shapes.pop(scales) != (*shape[:-2], *grid):
                raise UsageError(f"{scales} does not fit its weight, in blocks of {block}.")
            self.scaled.add(name)

    def _list_mxfp4(self) -> None:
        for blocks in [name for name in self.shapes if name.endswith("_blocks")]:
            name = blocks.removesuffix("_blocks")
            shape = self.shapes.pop(blocks)
            if len(shape) != 4 or self.shapes.pop(f"{name}_scales", None) != shape[:-1]:
                raise UsageError(f"{blocks} lacks scales that fit it.")
            experts, outputs, count, size = shape
            self.shapes[name] = (experts, 2 * count * size, outputs)
            self.scaled.add(name)

    def __getitem__(self, name: str) -> Tensor:
        name = self.in_files[name]
        if name not in self.scaled:
            return self.stored(name)
        return self._from_fp8(name) if self.method == "fp8" else self._from_mxfp4(name)

    def _from_fp8(self, name: str) -> Tensor:
        """The blocks at the edges can be smaller."""
        codes, scales = self.stored(name), self.stored(f"{name}_scale_inv")
        if scales.dtype == torch.uint8:
            scales = torch.exp2(scales.float() - _EXPONENT_BIAS)
        for axis, size in zip((-2, -1), self.block, strict=True):
            scales = scales.float().repeat_interleave(size, axis).narrow(axis, 0, codes.shape[axis])
        return (codes.float() * scales).to(self.dtype)

    def _from_mxfp4(self, name: str) -> Tensor:
        """A byte is two numbers, the first in its low half. Each block has a power of two."""
        blocks, scales = self.stored(f"{name}_blocks"), self.stored(f"{name}_scales")
        numbers = torch.tensor([*_E2M1, *(-each for each in _E2M1)])
        weights = torch.empty(*blocks.shape[:-1], 2 * blocks.shape[-1], dtype=self.dtype)
        for weight, own, exponents in zip(weights, blocks, scales, strict=True):  # By expert.
            codes = torch.stack([own & 15, own >> 4], dim=-1).flatten(-2).int()
            weight.copy_(numbers[codes].ldexp(exponents[..., None].int() - _EXPONENT_BIAS))
        return weights.flatten(2).transpose(1, 2)
