"""Putting adapters on a model's linears, and merging them into those."""

from collections.abc import Iterator, Mapping
from typing import Any

from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.moe_layer import MoELayer

from megatron_ext.errors import UsageError
from megatron_ext.features.lora.adapters import Adapter, LoRASettings, Site
from megatron_ext.features.lora.experts import MLP_SPLITS, RoutedAdapters
from megatron_ext.features.lora.targets import linear_parts

Parts = Mapping[str, dict[str, int]]


def attach_adapters(gpt: Any, settings: LoRASettings) -> None:
    parts = _parts(gpt.config)
    for layer in _layers(gpt):
        _require_known_attention(layer.self_attention, settings.targets)
        for owner, name, site in _sites(layer, parts):
            if site.parts_among(settings.targets):
                adapter = Adapter(site, settings)
                adapter.attach(site.linear)
                owner.add_module(f"lora_{name}", adapter)
        if "experts" in settings.targets and isinstance(layer.mlp, MoELayer):
            routed = RoutedAdapters(layer.mlp.experts, parts, layer.layer_number - 1, settings)
            layer.mlp.add_module("lora_routed", routed)


def merge_adapters(gpt: Any) -> None:
    for layer in _layers(gpt):
        sites = list(_sites(layer, _parts(gpt.config)))
        if routed := layer.mlp._modules.pop("lora_routed", None):
            sites += routed.sites(layer.mlp.experts)
        for owner, name, site in sites:
            if adapter := owner._modules.pop(f"lora_{name}", None):
                adapter.merge_into(site.weight)


def _layers(gpt: Any) -> list[Any]:
    """A hybrid model's Mamba layers have neither attention nor an MLP."""
    return [layer for layer in gpt.decoder.layers if hasattr(layer, "mlp")]


def _require_known_attention(attention: Any, targets: list[str]) -> None:
    """A --spec can have linears of other names, which would silently go without adapters."""
    if hasattr(attention, "in_proj") or isinstance(attention, IdentityOp):
        return  # Other layers have the attention.
    has_inputs = hasattr(attention, "linear_qkv") or hasattr(attention, "linear_kv_down_proj")
    lacking = [] if has_inputs else ["q", "k", "v"]
    if not hasattr(attention, "linear_proj"):
        lacking.append("o")
    if asked := [target for target in lacking if target in targets]:
        raise UsageError(f"--lora-targets: {type(attention).__name__} has no {', '.join(asked)}.")


def _parts(config: Any) -> Parts:
    queries_per_group = config.num_attention_heads // config.num_query_groups
    if config.attention_output_gate:  # The gates count as queries, as they do in transformers.
        queries_per_group *= 2
    return linear_parts(config.gated_linear_unit, queries_per_group)


def _sites(layer: Any, parts: Parts) -> Iterator[tuple[Any, str, Site]]:
    """All but the routed experts', each with its linear's owner and name."""
    number = layer.layer_number - 1
    attention = layer.self_attention
    for name in parts:
        linear = getattr(attention, f"linear_{name}", None)
        if linear is None:
            continue
        groups = attention.num_query_groups_per_partition if name == "qkv" else 1
        split, group = _attention_split(name, linear), attention.tp_group
        site = Site(linear, linear.weight, parts[name], split, group, number, groups=groups)
        yield attention, name, site

    mlp, scope = layer.mlp, ""
    if type(mlp) is not MLP:
        mlp, scope = getattr(mlp, "shared_experts", None), "shared_experts"
    if mlp is None:
        return
    for name, split in MLP_SPLITS.items():
        linear = getattr(mlp, f"linear_{name}")
        yield (
            mlp,
            name,
            Site(linear, linear.weight, parts[name], split, mlp.tp_group, number, scope),
        )


def _attention_split(name: str, linear: Any) -> Any:
    if name == "proj":
        return "row"
    # Most layers hold the latents' down-projections whole, but a --spec can split them.
    is_split = getattr(linear.weight, "tensor_model_parallel", False)
    return "whole" if name.endswith("down_proj") and not is_split else "column"
