"""The range of each channel that goes into each linear, and the file that keeps these.

Smoothing scales a channel, and its range with it. So one file serves every scheme and alpha.
"""

import hashlib
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from megatron_ext.convert.torch_dist import Weights
from megatron_ext.errors import UsageError
from megatron_ext.features.quantization.linears import linears_of, unweighted
from megatron_ext.files.versions import require_known_version

# In a folder of its own, since vLLM takes any safetensors file beside config.json for weights.
_FILE = Path("calibration", "ranges.safetensors")
_VERSION = 1


@dataclass
class Statistics:
    model: str
    """A digest of the weights that they were measured with."""
    percentile: float
    ranges: dict[str, Tensor] = field(default_factory=dict)
    """By linear. Those of an expert that got no token are 0."""

    @contextmanager
    def measuring(self, layer: Any, tokens: int) -> Iterator[None]:
        """`tokens` is how many will pass through the layer."""
        with ExitStack() as hooks:
            observers = {}
            for linear in linears_of(layer):
                observer = _Observer(linear.module.weight.shape[1], self.percentile, tokens)
                observers[linear.name] = observer
                for handle in linear.hook_input(observer):
                    hooks.enter_context(handle)
            yield
        for name, observer in observers.items():
            self.ranges[name] = observer.ranges()
            if not self.ranges[name].isfinite().all():
                raise UsageError(f"the input of {name} is not finite. Did the model's run diverge?")

    def save(self, folder: Path) -> None:
        facts = {"version": _VERSION, "model": self.model, "percentile": self.percentile}
        (folder / _FILE).parent.mkdir()
        (folder / _FILE).write_bytes(save(self.ranges, {key: str(facts[key]) for key in facts}))

    @classmethod
    def load(cls, place: str) -> Self:
        """From the file itself, or a folder above it."""
        paths = (Path(place, _FILE), Path(place, _FILE.name), Path(place))
        path = next(filter(Path.is_file, paths), None)
        if path is None:
            raise UsageError(f"--calibration-statistics {place} has no {_FILE}.")
        try:
            with safe_open(path, "pt") as file:
                facts = file.metadata() or {}
            require_known_version(int(facts["version"]), _VERSION, path)
            return cls(facts["model"], float(facts["percentile"]), load_file(path))
        except (OSError, SafetensorError, KeyError, ValueError) as error:
            raise UsageError(f"{path} does not hold the statistics of quantize.") from error


def digest_of(weights: Weights, keys: list[str], bounds: dict[str, float]) -> str:
    """Of the weights and the clamps. A merge or a partly frozen run may change a single layer."""
    digest = hashlib.sha256(repr(sorted(bounds.items())).encode())
    for key in keys:
        digest.update(weights[key].float().contiguous().numpy().data)
    return digest.hexdigest()


class _Observer:
    """Keeps as many of each channel's largest magnitudes as can lie above the percentile."""

    def __init__(self, width: int, percentile: float, most_tokens: int) -> None:
        self.percentile = percentile
        self.kept = self._above(most_tokens) + 1
        self.largest = torch.zeros(1, width)
        self.tokens = 0

    def _above(self, tokens: int) -> int:
        return tokens - math.ceil(round(tokens * self.percentile / 100, 6))

    def __call__(self, hidden: Tensor, routed: Tensor | None) -> None:
        rows = unweighted(hidden, routed).flatten(end_dim=-2).abs()
        self.tokens += len(rows)
        rows = torch.cat([self.largest.to(rows.device), rows])
        if self.kept == 1:
            self.largest = rows.amax(dim=0, keepdim=True)
        else:
            self.largest = rows.topk(min(self.kept, len(rows)), dim=0).values

    def ranges(self) -> Tensor:
        return self.largest[self._above(self.tokens)].cpu().clone()
