"""Rules that tie values of config.json to Megatron's arguments, each in both directions."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatron_ext.errors import UsageError

Values = dict[str, Any]


@dataclass(frozen=True)
class Rule:
    read: Callable[[Any], Values]
    """From a transformers config to arguments, by dest. Raises what `refusal` returns."""
    write: Callable[[Namespace], Values]
    """From a normalized model to config.json. It need not notice what it cannot express."""
    keys: str = ""
    """Those of config.json that it accounts for, separated by spaces."""


def refusal(key: str, value: Any, reason: str) -> UsageError:
    return UsageError(f"config.json has {key} = {value!r}, but {reason}.")


def same(**dests: str) -> Rule:
    """Keys that only have another name in Megatron."""
    return Rule(
        lambda config: {dest: getattr(config, key) for key, dest in dests.items()},
        lambda model: {key: getattr(model, dest) for key, dest in dests.items()},
        " ".join(dests),
    )


def only(**values: Any) -> Rule:
    """Keys of which Megatron can follow just one value."""

    def read(config: Any) -> Values:
        refusals = [
            refusal(key, found, f"only {value!r} has a counterpart in Megatron")
            for key, value in values.items()
            if (found := getattr(config, key, value)) != value
        ]
        if refusals:
            raise UsageError(*(each.problems[0] for each in refusals))
        return {}

    return Rule(read, lambda _: values, " ".join(values))


def implies(**arguments: Any) -> Rule:
    """What a family's code does without a key for it."""
    return Rule(lambda _: arguments, lambda _: {})


def opposite(key: str, dest: str) -> Rule:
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


def _read_biases(config: Any) -> Values:
    if config.attention_bias != config.mlp_bias:
        reason = "in Megatron one switch covers attention_bias and mlp_bias"
        raise refusal("attention_bias", config.attention_bias, reason)
    return {"add_bias_linear": config.mlp_bias}


BIASES = Rule(
    _read_biases,
    lambda model: dict.fromkeys(("attention_bias", "mlp_bias"), model.add_bias_linear),
    "attention_bias mlp_bias",
)


def _read_gelu(config: Any) -> Values:
    name = config.activation_function
    if name not in ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"):
        raise refusal("activation_function", name, "Megatron's GPT-2 needs a GELU")
    return {"bias_gelu_fusion": name != "gelu"}


GELU = Rule(
    _read_gelu,
    lambda model: {"activation_function": "gelu_new" if model.bias_gelu_fusion else "gelu"},
    "activation_function",
)


def _window(size: int | None) -> Values:
    # transformers counts the token itself, and Megatron those before it.
    return {"window_size": (size - 1, 0) if size else None}


def _size_of_window(model: Namespace) -> int | None:
    return model.window_size[0] + 1 if model.window_size else None


def _read_layer_windows(config: Any) -> Values:
    slides = [int(kind == "sliding_attention") for kind in config.layer_types]
    if not any(slides):
        return {}
    return _window(config.sliding_window) | {"window_attn_skip_freq": slides}


def _write_layer_windows(model: Namespace) -> Values:
    slides = model.window_attn_skip_freq or [bool(model.window_size)] * model.num_layers
    return SWITCHED_WINDOW.write(model) | {
        "max_window_layers": slides.index(1) if any(slides) else model.num_layers,
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
    }


WINDOW = Rule(
    lambda config: _window(config.sliding_window),
    lambda model: {"sliding_window": _size_of_window(model)},
    "sliding_window",
)
SWITCHED_WINDOW = Rule(
    WINDOW.read,
    lambda model: WINDOW.write(model) | {"use_sliding_window": bool(model.window_size)},
    "sliding_window use_sliding_window max_window_layers",
)
LAYER_WINDOWS = Rule(
    _read_layer_windows, _write_layer_windows, f"{SWITCHED_WINDOW.keys} layer_types"
)


def _pattern(has_experts: list[bool]) -> Values:
    # As with the flag: 1 stores the layers stacked, and a list stores them one by one.
    return {"moe_layer_freq": 1 if all(has_experts) else [int(each) for each in has_experts]}


SPARSE_LAYERS = Rule(
    lambda config: _pattern(
        [
            layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0
            for layer in range(config.num_hidden_layers)
        ]
    ),
    lambda model: {
        "decoder_sparse_step": 1,
        "mlp_only_layers": [i for i, sparse in enumerate(model.moe_layer_freq) if not sparse],
    },
    "decoder_sparse_step mlp_only_layers",
)
DENSE_FIRST = Rule(
    lambda config: _pattern(
        [layer >= config.first_k_dense_replace for layer in range(config.num_hidden_layers)]
    ),
    lambda model: {"first_k_dense_replace": [*model.moe_layer_freq, 1].index(1)},
    "first_k_dense_replace",
)
SHARED_EXPERTS = Rule(
    lambda config: {
        "moe_shared_expert_intermediate_size": (config.n_shared_experts or 0)
        * config.moe_intermediate_size
        or None
    },
    # transformers always builds them, so a model without any has no counterpart.
    lambda model: {
        "n_shared_experts": (model.moe_shared_expert_intermediate_size or 0)
        // model.moe_ffn_hidden_size
        or 1
    },
    "n_shared_experts",
)


def expert_groups(best: int, with_groups: str, without_groups: str) -> Rule:
    """Routing within the best groups, where a group's score is the sum of its `best` experts'."""

    def read(config: Any) -> Values:
        method = getattr(config, "topk_method", with_groups)
        if method not in (with_groups, without_groups):
            raise refusal("topk_method", method, "that has no counterpart in Megatron")
        if method != with_groups or config.topk_group in (None, config.n_group):
            return {}
        if (theirs := config.num_experts_per_tok // config.topk_group) != best:
            reason = f"Megatron would rank the groups by their best {theirs} experts, not {best}"
            raise refusal("topk_group", config.topk_group, reason)
        return {"moe_router_num_groups": config.n_group, "moe_router_group_topk": config.topk_group}

    return Rule(
        read,
        lambda model: {
            "topk_method": with_groups if model.moe_router_num_groups else without_groups,
            "n_group": model.moe_router_num_groups or 1,
            "topk_group": model.moe_router_group_topk or 1,
        },
        "topk_method n_group topk_group",
    )


def _read_sigmoid_scores(config: Any) -> Values:
    if bool(config.norm_topk_prob) != (config.num_experts_per_tok > 1):
        reason = "Megatron normalizes sigmoid scores exactly if a token has several experts"
        raise refusal("norm_topk_prob", config.norm_topk_prob, reason)
    return {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}


SIGMOID_SCORES = Rule(
    _read_sigmoid_scores,
    lambda model: {"norm_topk_prob": model.moe_router_topk > 1},
    "norm_topk_prob",
)


def _read_latent_heads(config: Any) -> Values:
    if config.num_key_value_heads not in (None, config.num_attention_heads):
        reason = "latent attention has a key for each head"
        raise refusal("num_key_value_heads", config.num_key_value_heads, reason)
    return {"multi_latent_attention": True, "qk_layernorm": True}


LATENT_HEADS = Rule(
    _read_latent_heads,
    lambda model: {"num_key_value_heads": model.num_attention_heads},
    "num_key_value_heads head_dim qk_head_dim",  # transformers derives the last two.
)
DEPTHS = Rule(
    lambda config: {"mtp_num_layers": getattr(config, "num_nextn_predict_layers", 0) or None},
    lambda model: {"num_nextn_predict_layers": model.mtp_num_layers or 0},
    "num_nextn_predict_layers",
)
