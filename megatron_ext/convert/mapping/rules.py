"""Rules that tie values of config.json to Megatron's arguments, each in both directions.

One rule serves import and export, so the two cannot drift apart. Here are the ways to make one, and
the rules that several families share.
"""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatron_ext.errors import UsageError

Values = dict[str, Any]


@dataclass(frozen=True)
class Rule:
    read: Callable[[Any], Values]
    """Turns a transformers config into arguments, by dest. It raises what `refusal` returns."""
    write: Callable[[Namespace], Values]
    """Turns a normalized model into config.json. It need not notice what it cannot express."""
    keys: str = ""
    """The keys of config.json that the rule accounts for, separated by spaces."""


def refusal(key: str, value: Any, reason: str) -> UsageError:
    return UsageError(f"config.json has {key} = {value!r}, but {reason}.")


def same(**dests: str) -> Rule:
    """A rule for keys that only have another name in Megatron."""
    return Rule(
        lambda config: {dest: getattr(config, key) for key, dest in dests.items()},
        lambda model: {key: getattr(model, dest) for key, dest in dests.items()},
        " ".join(dests),
    )


def only(**values: Any) -> Rule:
    """A rule for keys of which Megatron can follow just one value."""

    def read(config: Any) -> Values:
        problems: list[str] = []
        for key, value in values.items():
            found = getattr(config, key, value)
            if found != value:
                reason = f"only {value!r} has a counterpart in Megatron"
                problems += refusal(key, found, reason).problems
        if problems:
            raise UsageError(*problems)
        return {}

    return Rule(read, lambda _: values, " ".join(values))


def implies(**arguments: Any) -> Rule:
    """A rule for what a family's code always does, without a key for it."""
    return Rule(lambda _: arguments, lambda _: {})


def moot(keys: str) -> Rule:
    """A rule for keys that other keys override, or that have no say in the logits."""
    return Rule(lambda _: {}, lambda _: {}, keys)


def opposite(key: str, dest: str) -> Rule:
    """A rule for a switch that Megatron names the other way round."""
    return Rule(
        lambda config: {dest: not getattr(config, key)},
        lambda model: {key: not getattr(model, dest)},
        key,
    )


def _read_heads(config: Any) -> Values:
    heads = config.num_attention_heads
    groups = config.num_key_value_heads or heads
    if heads % groups:
        raise refusal("num_key_value_heads", groups, f"that does not divide the {heads} heads")
    return {
        "kv_channels": getattr(config, "head_dim", None) or config.hidden_size // heads,
        "group_query_attention": groups != heads,
        "num_query_groups": groups,
    }


HEADS = Rule(
    _read_heads,
    lambda model: {"head_dim": model.kv_channels, "num_key_value_heads": model.num_query_groups},
    "head_dim num_key_value_heads",
)


def _read_window(config: Any) -> Values:
    # transformers counts the token itself, and Megatron those before it.
    size = config.sliding_window
    return {"window_size": (size - 1, 0) if size else None}


def _write_window(model: Namespace) -> Values:
    return {"sliding_window": model.window_size[0] + 1 if model.window_size else None}


WINDOW = Rule(_read_window, _write_window, "sliding_window")


def _read_layer_windows(config: Any) -> Values:
    slides = [int(kind == "sliding_attention") for kind in config.layer_types]
    if not any(slides):
        return {}
    return WINDOW.read(config) | {"window_attn_skip_freq": slides}


def _write_layer_windows(model: Namespace) -> Values:
    slides = model.window_attn_skip_freq or [bool(model.window_size)] * model.num_layers
    kinds = ["sliding_attention" if each else "full_attention" for each in slides]
    return WINDOW.write(model) | {"layer_types": kinds}


LAYER_WINDOWS = Rule(_read_layer_windows, _write_layer_windows, "sliding_window layer_types")

ROUTER = same(num_experts_per_tok="moe_router_topk", router_aux_loss_coef="moe_aux_loss_coeff")


def expert_layers(has_experts: list[bool]) -> Values:
    """The argument that says which layers have experts."""
    # As with the flag: 1 stores the layers stacked, and a list stores them one by one.
    return {"moe_layer_freq": 1 if all(has_experts) else [int(each) for each in has_experts]}
