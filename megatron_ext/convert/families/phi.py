"""Phi-3 and Phi-4, which store queries, keys and values as one linear, and may have LongRoPE."""

from argparse import Namespace
from typing import Any

from megatron_ext.convert.families.llama import like_llama
from megatron_ext.convert.mapping.rope import PARTIAL_ROPE, ROPE
from megatron_ext.convert.mapping.rules import HEADS, WINDOW, Rule, Values, moot, only, same

_FIRST_LENGTH = "original_max_position_embeddings"


def _read_rope(config: Any) -> Values:
    rest = dict(config.rope_parameters)
    if rest["rope_type"] != "longrope":
        return PARTIAL_ROPE.read(config)
    first = rest.pop(_FIRST_LENGTH)
    values = {
        "longrope_factors": [*map(float, rest.pop("short_factor") + rest.pop("long_factor"))],
        "longrope_lengths": [first, config.max_position_embeddings],
        # Up to here transformers uses the short factors. A run that asks for more gets the long.
        "max_position_embeddings": first,
    }
    return values | PARTIAL_ROPE.read(Namespace(rope_parameters=rest | {"rope_type": "default"}))


def _write_rope(model: Namespace) -> Values:
    values = PARTIAL_ROPE.write(model)
    if factors := model.longrope_factors:
        half = len(factors) // 2
        both = {"short_factor": factors[:half], "long_factor": factors[half:]}
        values["rope_scaling"] = {"type": "longrope", **both}
        values[_FIRST_LENGTH], values["max_position_embeddings"] = model.longrope_lengths
    return values


PHI3 = like_llama(
    "phi3",
    "Phi3",
    HEADS,
    WINDOW,
    Rule(_read_rope, _write_rope, f"{ROPE.keys} {_FIRST_LENGTH}"),
    same(resid_pdrop="hidden_dropout"),
    only(attention_bias=False, mlp_bias=False, lm_head_bias=False),
    moot("embd_pdrop full_attn_mod interpolate_factor"),
    without=(ROPE,),
    inner={"self_attention.linear_qkv": "self_attn.qkv_proj", "mlp.linear_fc1": "mlp.gate_up_proj"},
)
