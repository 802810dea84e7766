"""What quantizing has cost: the perplexity, and the linears that lose most."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from megatron_ext.features.quantization.clamps import clamped
from megatron_ext.features.quantization.linears import Linear
from megatron_ext.inference.evaluation import Score

_SHOWN = 5
_TINY = 1e-30


@dataclass
class Report:
    before: Score = field(default_factory=Score)
    after: Score = field(default_factory=Score)
    errors: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """Relative ones, for each layer and kind as --skip-layers names them."""

    def add(self, layer: int, kind: str, found: Tensor, exact: Tensor) -> None:
        """Each row counts alike, so that a few huge ones do not hide the rest."""
        shares = (found - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=_TINY)
        if shares.numel():
            self.errors[f"{layer}:{kind}"].append(float(shares.mean()))

    @contextmanager
    def comparing(
        self, layer: int, linears: list[Linear], exact: dict[str, Tensor], bounds: dict[str, float]
    ) -> Iterator[None]:
        """Hold what each rounded linear computes against the `exact` weight on the exact input.

        Enter it before the inputs are rounded. The exact input has the model's clamps, `bounds`.
        """
        with ExitStack() as hooks:
            for linear in linears:
                weight = exact[f"{linear.name}.weight"]
                comparison = _Comparison(self, layer, linear.kind, weight, bounds.get(linear.kind))
                for handle in linear.hook_input(comparison.exact):
                    hooks.enter_context(handle)
                hooks.enter_context(linear.module.register_forward_hook(comparison.found))
            yield

    def ranking(self) -> dict[str, float]:
        means = {name: statistics.fmean(each) for name, each in self.errors.items()}
        return dict(sorted(means.items(), key=lambda pair: -pair[1]))

    def as_json(self) -> dict[str, Any]:
        figures: dict[str, Any] = {"tokens": self.before.tokens}
        if self.before.tokens:
            figures["perplexity_before"] = self.before.perplexity
            figures["perplexity_after"] = self.after.perplexity
        return figures | {"errors": self.ranking()}

    def lines(self) -> Iterator[str]:
        if self.before.tokens:
            before, after = self.before.perplexity, self.after.perplexity
            yield (
                f"perplexity {before:.3f} before and {after:.3f} after "
                f"({after / before - 1:+.2%}), on {self.before.tokens:,} tokens"
            )
        worst = list(self.ranking().items())[:_SHOWN]
        what = "outputs" if self.before.tokens else "weights"
        listed = ", ".join(f"{name} {error:.1%}" for name, error in worst)
        yield f"the linears whose {what} change most, for --skip-layers: {listed}"


@dataclass
class _Comparison:
    report: Report
    layer: int
    kind: str
    weight: Tensor
    bound: float | None

    def exact(self, hidden: Tensor, routed: Tensor | None) -> None:
        if self.bound:
            hidden = clamped(self.bound, hidden, routed)
        self.expected = F.linear(hidden, self.weight.to(hidden.device))

    def found(self, module: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        # The module's own output may have its bias in it.
        self.report.add(self.layer, self.kind, F.linear(inputs[0], module.weight), self.expected)
