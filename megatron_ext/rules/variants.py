"""Layers that Megatron's flags cannot describe. `features/variants` builds them for conversions."""

import dataclasses
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from megatron_ext.arguments.options import Options, Role, option
from megatron_ext.models.builder import GPTConfig
from megatron_ext.rules.support import FUSED_WITH_TE_NORMS, NOT_IN_TORCH_LAYERS

NOT_WITH_SEPARATE_NORMS = f"{NOT_IN_TORCH_LAYERS} {FUSED_WITH_TE_NORMS}"
MAMBA_SIZES = ("mamba_state_dim", "mamba_head_dim", "mamba_num_groups", "mamba_num_heads")


@dataclass
class VariantOptions(Options):
    """Parts of other families' layers. An import sets them."""

    norm_placement: str = option(
        "before", choices=["before", "after", "around"], checkpoint=Role.SHAPE
    )
    """Where the attention and the MLP have a norm. OLMo 2 has it after them, and Gemma around."""

    qk_norm_across_heads: bool = option(False, checkpoint=Role.SHAPE)
    """Make --qk-layernorm one RMSNorm over all heads, as in OLMo."""

    tanh_geglu: bool = option(False, checkpoint=Role.SHAPE)
    """A gated MLP with the tanh approximation of GELU, as in Gemma."""

    scale_embedding: bool = option(False, checkpoint=Role.MEANING)
    """Multiply the embedding's output by the root of --hidden-size, as in Gemma."""

    attention_scale_channels: int | None = option(None, above=0, checkpoint=Role.MEANING)
    """Divide attention's scores by the root of this, and not of a head's channels."""

    window_rotary_base: int | None = option(None, above=0, checkpoint=Role.MEANING)
    """The --rotary-base of the layers that have a window. Their positions are never scaled."""

    longrope_lengths: list[int] | None = option(None, nargs=2, above=0, checkpoint=Role.MEANING)
    """For Phi's LongRoPE: the positions that it was first trained with, and those it has now."""

    longrope_factors: list[float] | None = option(None, above=0, checkpoint=Role.MEANING)
    """A divisor for each frequency, and then one more for each: those hold once
    --max-position-embeddings is above the first length."""

    latent_yarn_beta_fast: float | None = option(None, above=0, checkpoint=Role.MEANING)
    """YaRN's beta_fast in latent attention, in place of 32. Kimi K2 has 1."""

    plain_delta_norm: bool = option(False, checkpoint=Role.MEANING)
    """Leave a gated delta net's output norm out of --apply-layernorm-1p, as in Qwen3-Next."""


def variants_of(args: Namespace | None) -> dict[str, Any]:
    """By dest, those that differ from a plain GPT's."""
    plain = vars(VariantOptions())
    values = {dest: getattr(args, dest, plain[dest]) for dest in plain}
    return {dest: values[dest] for dest in plain if values[dest] != plain[dest]}


def has_gated_mlp(args: Namespace) -> bool:
    return args.swiglu or args.quick_geglu or getattr(args, "tanh_geglu", False)


def with_separate_norms(config: GPTConfig) -> GPTConfig:
    """Transformer Engine's layers, built from parts: no norm is fused into the linear after it."""
    kernels = dataclasses.replace(config.kernels, separate_norms=True)
    return type(config).extending(config, kernels=kernels, drops_query_norm=False)
