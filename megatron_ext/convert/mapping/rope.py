"""The rule for rotary positions (RoPE), with linear, Llama 3 and YaRN scaling.

Megatron has fewer settings than transformers, and other ones for latent attention. A setting that
it cannot follow is refused, since the model would load and give other logits.
"""

from argparse import Namespace
from typing import Any

from megatron_ext.convert.mapping.rules import Rule, Values, refusal
from megatron_ext.errors import UsageError

# Constants in Megatron's code.
_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_LATENT_YARN = {"beta_slow": 1, "truncate": True}
_BETA_FAST = 32.0

_YARN_DESTS = {
    "original_max_position_embeddings": "yarn_original_max_position_embeddings",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_correction_range_round_to_int",
}


def read_rope(parameters: Values, latent: bool = False) -> Values:
    # Each setting is popped once it is used. The rest must equal Megatron's constants.
    unread = {key: value for key, value in parameters.items() if value is not None}
    unread.pop("type", None)  # The older name of rope_type.
    kind = unread.pop("rope_type")
    values = {"position_embedding_type": "rope", "rotary_base": _pop_integer(unread, "rope_theta")}
    constants: Values = {"partial_rotary_factor": 1}
    if kind == "default":
        if latent:
            values["rope_type"] = "rope"
    elif kind == "yarn" and latent:
        length = unread.pop("original_max_position_embeddings")
        values |= _pop_yarn(unread, latent) | {"original_max_position_embeddings": length}
        values["rope_type"] = "yarn"
        if (beta := unread.pop("beta_fast", _BETA_FAST)) != _BETA_FAST:
            values["latent_yarn_beta_fast"] = float(beta)
        constants |= _LATENT_YARN
    elif kind == "yarn":
        values |= _pop_yarn(unread, latent) | {"position_embedding_type": "yarn"}
        values |= {dest: unread.pop(key, None) for key, dest in _YARN_DESTS.items()}
    elif kind == "llama3" and not latent:
        values |= {"use_rope_scaling": True, "rope_scaling_factor": unread.pop("factor")}
        constants |= _LLAMA3
    elif kind == "linear" and not latent:
        values["rotary_seq_len_interpolation_factor"] = _pop_integer(unread, "factor")
    else:
        raise refusal("rope_type", kind, "Megatron has no such scaling for this attention")
    _require_constants(unread, constants)
    return values


def _require_constants(unread: Values, constants: Values) -> None:
    problems = []
    for key, value in unread.items():
        if constants.get(key) != value:
            reason = f"always uses {constants[key]}" if key in constants else "has no counterpart"
            problems.append(
                f"config.json has the RoPE setting {key} = {value!r}, but Megatron {reason}."
            )
    if problems:
        raise UsageError(*problems)


def _pop_integer(unread: Values, key: str) -> int:
    value = unread.pop(key)
    if value != int(value):
        raise refusal(key, value, "Megatron takes a whole number")
    return int(value)


def _pop_yarn(unread: Values, latent: bool) -> Values:
    mscale = unread.pop("mscale", None)
    all_dim = unread.pop("mscale_all_dim", None)
    if latent and all_dim and not mscale:
        raise refusal("mscale_all_dim", all_dim, "Megatron needs an mscale beside it")
    if not (mscale and all_dim):  # transformers reads the two only as a pair.
        mscale = 1.0
        all_dim = 0.0
    factor = float(unread.pop("factor"))
    return {"rotary_scaling_factor": factor, "mscale": mscale, "mscale_all_dim": all_dim}


def _scaling(model: Namespace) -> Values | None:
    """The `rope_scaling` of config.json."""
    yarn = {"rope_type": "yarn", "type": "yarn", "factor": float(model.rotary_scaling_factor)}
    if model.mscale_all_dim:
        yarn |= {"mscale": float(model.mscale), "mscale_all_dim": float(model.mscale_all_dim)}
    if model.multi_latent_attention:
        length = {"original_max_position_embeddings": model.original_max_position_embeddings}
        betas = {"beta_fast": model.latent_yarn_beta_fast or _BETA_FAST, "beta_slow": 1.0}
        return yarn | length | betas if model.rope_type == "yarn" else None
    if model.position_embedding_type == "yarn":
        return yarn | {key: getattr(model, dest) for key, dest in _YARN_DESTS.items()}
    if model.use_rope_scaling:
        return {"rope_type": "llama3", "factor": float(model.rope_scaling_factor)} | _LLAMA3
    factor = model.rotary_seq_len_interpolation_factor
    if factor:
        return {"rope_type": "linear", "factor": float(factor)}
    return None


ROPE = Rule(
    lambda config: read_rope(config.rope_parameters, hasattr(config, "kv_lora_rank")),
    # Every release of transformers reads these. Before 5, rope_parameters is ignored in silence.
    lambda model: {"rope_theta": float(model.rotary_base), "rope_scaling": _scaling(model)},
    "rope_parameters rope_theta rope_scaling partial_rotary_factor",
)


def _read_partial(config: Any) -> Values:
    # Multimodal RoPE gives a text's token the same position on each of its axes.
    parameters = {key: value for key, value in config.rope_parameters.items() if "mrope" not in key}
    share = parameters.pop("partial_rotary_factor", None) or 1.0
    values = read_rope(parameters)
    if not 0 < share <= 1 or (share != 1 and values["position_embedding_type"] == "yarn"):
        raise refusal("partial_rotary_factor", share, "Megatron's YaRN turns whole heads")
    return values | {"rotary_percent": float(share)}


PARTIAL_ROPE = Rule(
    _read_partial,
    lambda model: ROPE.write(model) | {"partial_rotary_factor": model.rotary_percent},
    ROPE.keys,
)
"""For the families that can turn only the first channels of each head."""
