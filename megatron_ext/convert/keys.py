"""The names of weights, and where a `torch_dist` checkpoint stores them.

A weight's key has one layer and one expert, and calls each norm by its own name:
`decoder.layers.3.input_layernorm.weight`, `decoder.layers.3.mlp.experts.5.linear_fc1.weight`.
A checkpoint stacks experts, and layers if they are alike, and uses Transformer Engine's names for
the norms that it fuses into linears.
"""

import re
from argparse import Namespace
from dataclasses import dataclass

_FUSED_NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
    "self_attention.q_layernorm.": "self_attention.linear_q_up_proj.layer_norm_",
    "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj.layer_norm_",
}
_STACKED_LAYERS = re.compile(r"^decoder\.layers\.(?!\d)")
_STACKED_EXPERTS = "experts.experts."


@dataclass(frozen=True)
class Place:
    """A slice of a stored tensor."""

    name: str
    index: tuple[int, ...] = ()
    stack: tuple[int, ...] = ()
    """The sizes of the leading axes, which `index` points into."""


def key_template(name: str) -> str:
    """The key of a stored tensor's slices, with {} for each axis on which it is stacked."""
    for ours, stored in _FUSED_NORMS.items():
        name = name.replace(stored, ours)
    name = name.replace(".transformer_layer.", ".mtp_model_layer.")
    return _STACKED_LAYERS.sub("decoder.layers.{}.", name).replace(_STACKED_EXPERTS, "experts.{}.")


def place_of(key: str, args: Namespace) -> Place:
    """Where a run with these arguments looks for a weight."""
    if not (match := re.match(r"(decoder|mtp)\.layers\.(\d+)\.", key)):
        return Place(key)
    in_decoder, pattern = match[1] == "decoder", args.moe_layer_freq
    layer = int(match[2]) if in_decoder else -1
    has_experts = args.num_experts and (pattern == 1 or pattern[layer])
    latent = args.multi_latent_attention
    is_fused = (not latent, not has_experts, latent, latent)
    for (ours, stored), applies in zip(_FUSED_NORMS.items(), is_fused, strict=True):
        key = key.replace(ours, stored) if applies else key
    key = key.replace(".mtp_model_layer.", ".transformer_layer.")

    axes = []
    if in_decoder and pattern == 1:
        key = key.replace(match[0], "decoder.layers.")
        axes.append((layer, args.num_layers))
    if expert := re.search(r"experts\.(\d+)\.", key):
        key = key.replace(expert[0], _STACKED_EXPERTS)
        axes.append((int(expert[1]), args.num_experts))
    return Place(key, tuple(index for index, _ in axes), tuple(size for _, size in axes))
