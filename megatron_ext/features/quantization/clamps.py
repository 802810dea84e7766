"""Clamp fine-tuning: bounds on the linears' inputs and weights, applied in the forward pass.

The model learns to live without outliers, and `quantize` takes the bounds as its static ranges.
"""

from __future__ import annotations

import functools
import math
import re
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from megatron_ext.arguments.exclusive import FSDP
from megatron_ext.arguments.options import Options, Role, option
from megatron_ext.errors import UsageError
from megatron_ext.feature import Feature, ModelHook
from megatron_ext.features.quantization.linears import KINDS, Linear, kind_of, linears_of
from megatron_ext.models.builder import GPTConfig
from megatron_ext.rules.variants import NOT_WITH_SEPARATE_NORMS, with_separate_norms
from megatron_ext.toolkit.adapters import freezes_base

if TYPE_CHECKING:
    from megatron_ext.convert.exporting import Export
    from megatron_ext.convert.torch_dist import Weights
    from megatron_ext.inference.model import LanguageModel


def _bound() -> Any:
    return option(None, above=0, at_most=math.inf, checkpoint=Role.MEANING)


@dataclass
class ClampOptions(Options):
    """Bounds on magnitudes, for a model that is to be quantized. inf lifts a checkpoint's."""

    clamp_qkv_input: float | None = _bound()
    """On the input of the queries', keys' and values' linear, after its norm."""

    clamp_qkv_weight: float | None = _bound()
    """On that linear's weight."""

    clamp_out_input: float | None = _bound()
    """On the input of the attention's output linear."""

    clamp_out_weight: float | None = _bound()
    """On that linear's weight."""

    clamp_fc1_input: float | None = _bound()
    """On the input of each MLP's and expert's first linear, after its norm."""

    clamp_fc1_weight: float | None = _bound()
    """On that linear's weight."""

    clamp_fc2_input: float | None = _bound()
    """On the input of each MLP's and expert's second linear."""

    clamp_fc2_weight: float | None = _bound()
    """On that linear's weight."""


# With these, there are other layers, or a linear's module is not called.
_UNSUPPORTED = """
    spec hybrid_layer_pattern retro_add_retriever experimental_attention_variant cuda_graph_impl
    use_transformer_engine_op_fuser use_grouped_gemm_for_dense_mlp mla_down_proj_fusion
    moe_megakernel_backend use_grouped_gemm_for_shared_expert moe_virtual_expert_load_balance
"""
# With these, a kernel needs the parameter itself.
_NOT_WITH_WEIGHTS = f"""
    {FSDP} fp8_param_gather fp4_param_gather delay_wgrad_compute moe_single_grouped_weight
    cpu_offloading_num_layers overlap_dispatch_backward_with_experts_wgrad
    tensor_parallel_num_weight_shards expert_tensor_parallel_num_weight_shards
"""
# These pad an expert's tokens, which then no longer match the router's weights.
_NOT_WITH_EXPERTS_FC2 = "fp8 fp4 moe_use_grouped_tensor"
_WEIGHT = re.compile(r"weight\d*")  # Grouped experts have one each.
_KEY = re.compile(r"decoder\.layers\.\d+\.(.+)\.weight")


def bounds_of(args: Namespace | None, part: str) -> dict[str, float]:
    """By kind of linear. `part` is "input" or "weight"."""
    bounds = {kind: getattr(args, f"clamp_{kind}_{part}", None) for kind in KINDS}
    return {kind: bound for kind, bound in bounds.items() if bound and bound < math.inf}


class Clamps(Feature):
    name = "clamps"
    options = ClampOptions
    has_own_activations = True

    def is_on(self) -> bool:
        return bool(self.describe(self.args))

    def describe(self, args: Namespace | None) -> dict[str, Any]:
        return {
            f"clamp_{kind}_{part}": bound
            for part in ("input", "weight")
            for kind, bound in bounds_of(args, part).items()
        }

    @property
    def _splits_norms(self) -> bool:
        """Transformer Engine fuses a norm with its linear, and the clamp must come between."""
        is_on_te = self.args.transformer_impl == "transformer_engine"
        return is_on_te and bool({"qkv", "fc1"} & bounds_of(self.args, "input").keys())

    def adapt(self) -> None:
        if bounds_of(self.args, "weight"):  # The fused gradient would go past the clamp.
            self.args.gradient_accumulation_fusion = False

    def problems(self) -> Iterator[str]:
        command, args = self.command, self.args
        yield from command.refusing(_UNSUPPORTED, "a clamp")
        if self._splits_norms:
            yield from command.refusing(
                NOT_WITH_SEPARATE_NORMS, "a clamp on the input of qkv or fc1"
            )
        if args.num_experts and "fc2" in bounds_of(args, "input"):
            yield from command.refusing(_NOT_WITH_EXPERTS_FC2, "--clamp-fc2-input with experts")
        for kind in bounds_of(args, "weight"):
            flag = command.spell(f"clamp_{kind}_weight")
            yield from command.refusing(_NOT_WITH_WEIGHTS, flag)
            if freezes_base(command):
                yield (
                    f"{flag} cannot bound a frozen model with adapters, such as LoRA's: they "
                    "would add to its weights. Clamp only inputs, or train the whole model. To "
                    "keep a checkpoint's clamps on weights, start from its export-hf."
                )

    def model_config(self, config: GPTConfig) -> GPTConfig:
        if not self._splits_norms or not isinstance(config, GPTConfig):
            return config
        return with_separate_norms(config)

    def model_hooks(self) -> list[ModelHook]:
        return [self._attach]

    def _attach(self, model: Any) -> None:
        clamp_inputs(model, bounds_of(self.args, "input"))
        bounds = bounds_of(self.args, "weight")
        self.weight_clamps = [
            _WeightClamp(linear.module, bounds[linear.kind])
            for linear in _linears(model)
            if linear.kind in bounds
        ]

    def for_inference(self, model: LanguageModel) -> None:
        for clamp in self.weight_clamps:
            clamp.make_permanent()

    def for_export(self, export: Export) -> None:
        if bounds := bounds_of(export.model, "weight"):
            export.weights = _ClampedWeights(export.weights, bounds)
        if kinds := ", ".join(bounds_of(export.model, "input")):
            export.caveats.append(
                f"WARNING: the model was trained with clamps on the inputs of {kinds}. This export "
                "lacks them, and so computes something else. Only static scales can hold them: "
                "use megatron-ext quantize --scheme w8a8 or fp8."
            )


def _linears(gpt: Any) -> list[Linear]:
    """Those of a second trunk too, such as a critic that starts as a copy of the model."""
    trunks = [each for name, each in gpt.named_modules() if name.rpartition(".")[2] == "decoder"]
    return [linear for trunk in trunks for layer in trunk.layers for linear in linears_of(layer)]


def clamp_inputs(gpt: Any, bounds: dict[str, float]) -> None:
    for linear in _linears(gpt):
        if linear.kind not in bounds:
            continue
        if hasattr(linear.module, "layer_norm_weight"):
            raise UsageError(f"--clamp-{linear.kind}-input: {linear.name} has its norm inside.")
        linear.hook_input(functools.partial(clamped, bounds[linear.kind]))


def clamped(bound: float, hidden: Tensor, routed: Tensor | None) -> Tensor:
    if routed is None:
        return hidden.clamp(-bound, bound)
    bounds = (bound * routed).to(hidden.dtype)
    return hidden.clamp(-bounds, bounds)


class _WeightClamp:
    """During a linear's call, a clamped copy hides each of its weights."""

    def __init__(self, linear: Any, bound: float) -> None:
        self.bound = bound
        self.linear = linear
        self.names = list(filter(_WEIGHT.fullmatch, linear._parameters))
        self.hooks = [
            linear.register_forward_pre_hook(self._hide),
            linear.register_forward_hook(self._reveal, always_call=True),
        ]

    def _hide(self, linear: Any, inputs: Any) -> None:
        weights = {name: linear._parameters[name] for name in self.names}
        ensure_params_ready(list(weights.values()))  # DDP's own hook waits only after this one.
        for name, weight in weights.items():
            vars(linear)[name] = weight.clamp(-self.bound, self.bound)

    def _reveal(self, linear: Any, inputs: Any, output: Any) -> None:
        for name in self.names:
            vars(linear).pop(name, None)

    @torch.no_grad()
    def make_permanent(self) -> None:
        for name in self.names:
            getattr(self.linear, name).clamp_(-self.bound, self.bound)
        for hook in self.hooks:
            hook.remove()


class _ClampedWeights:
    def __init__(self, weights: Weights, bounds: dict[str, float]) -> None:
        self.weights = weights
        self.shapes = weights.shapes
        self.bounds = bounds

    def __getitem__(self, key: str) -> Tensor:
        match = _KEY.fullmatch(key)
        bound = match and self.bounds.get(kind_of(match[1]) or "")
        return self.weights[key].clamp(-bound, bound) if bound else self.weights[key]
