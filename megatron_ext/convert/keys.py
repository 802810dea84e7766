"""The names of weights, and where a `torch_dist` checkpoint stores them.

A weight's key has one layer and one expert, and calls each norm by its own name:
`decoder.layers.3.input_layernorm.weight`, `decoder.layers.3.mlp.experts.5.linear_fc1.weight`.
A checkpoint stacks experts, and layers if they are alike, and uses Transformer Engine's names for
the norms that it fuses into linears.
"""

import re
from argparse import Namespace
from dataclasses import dataclass

from megatron_ext.models.layers import FUSED_NORM_KEYS

_STACKED_LAYERS = re.compile(r"^decoder\.layers\.(?!\d)")
_STACKED_EXPERTS = "experts.experts."
_MAMBA_NORM = "mixer.in_proj.layer_norm_"
_DELTA_NORM = "self_attention.in_proj.layer_norm_"


@dataclass(frozen=True)
class Place:
    """A slice of a stored tensor."""

    name: str
    index: tuple[int, ...] = ()
    """The slice's layer and expert, as far as the tensor stacks them."""
    stack: tuple[int, ...] = ()
    """The sizes of the leading axes, which `index` points into."""


def key_template(name: str) -> str:
    """The key of a stored tensor's slices, with {} for each axis on which it is stacked."""
    for ours, stored in FUSED_NORM_KEYS.items():
        name = name.replace(stored, ours)
    name = name.replace(_DELTA_NORM, "input_layernorm.").replace(_MAMBA_NORM, "norm.")
    name = name.replace(".transformer_layer.", ".mtp_model_layer.")
    name = _STACKED_LAYERS.sub("decoder.layers.{}.", name)
    return name.replace(_STACKED_EXPERTS, "experts.{}.")


def place_of(key: str, args: Namespace) -> Place:
    """Where a run with these arguments looks for a weight."""
    match = re.match(r"(decoder|mtp)\.layers\.(\d+)\.", key)
    if not match:
        return Place(key)
    in_decoder = match[1] == "decoder"
    layer = int(match[2]) if in_decoder else -1  # An MTP depth is built like the last layer.
    layers_are_alike = args.moe_layer_freq == 1 and not args.linear_attention_freq
    has_experts = bool(
        args.num_experts and (args.moe_layer_freq == 1 or args.moe_layer_freq[layer])
    )

    if args.hybrid_layer_pattern:
        layers_are_alike = False
        has_experts = args.hybrid_layer_pattern[layer] == "E"
        key = key.replace(f"{match[0]}norm.", match[0] + _MAMBA_NORM)
    if args.linear_attention_freq and args.linear_attention_freq[layer]:
        key = key.replace("input_layernorm.", _DELTA_NORM)
    for ours, stored in FUSED_NORM_KEYS.items():
        if _is_fused(ours, args.multi_latent_attention, has_experts):
            key = key.replace(ours, stored)
    key = key.replace(".mtp_model_layer.", ".transformer_layer.")

    index = []
    stack = []
    if in_decoder and layers_are_alike:
        key = key.replace(match[0], "decoder.layers.")
        index.append(layer)
        stack.append(args.num_layers)
    expert = re.search(r"experts\.(\d+)\.", key)
    if expert:
        key = key.replace(expert[0], _STACKED_EXPERTS)
        index.append(int(expert[1]))
        stack.append(args.num_experts)
    return Place(key, tuple(index), tuple(stack))


def _is_fused(norm: str, has_latents: bool, has_experts: bool) -> bool:
    """Transformer Engine fuses a norm only where a single linear reads its output."""
    if norm == "input_layernorm.":
        return not has_latents
    if norm == "pre_mlp_layernorm.":
        return not has_experts
    return has_latents  # Otherwise these names are the QK norms, which no linear follows.
