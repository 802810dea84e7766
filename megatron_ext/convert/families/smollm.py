"""SmolLM3, which is Llama without rotary positions in some layers."""

from argparse import Namespace
from typing import Any

from megatron_ext.convert.families.llama import BIASES, like_llama
from megatron_ext.convert.mapping.rules import HEADS, Rule, Values, moot, only


def _read_rotating(config: Any) -> Values:
    # Despite its name, no_rope_layers has a 1 for each layer that rotates.
    skips = [int(not each) for each in config.no_rope_layers[: config.num_hidden_layers]]
    return {"no_rope_freq": skips if any(skips) else None}


def _write_rotating(model: Namespace) -> Values:
    return {
        "no_rope_layers": [int(not each) for each in model.no_rope_freq or [0] * model.num_layers]
    }


SMOLLM3 = like_llama(
    "smollm3",
    "SmolLM3",
    HEADS,
    BIASES,
    Rule(_read_rotating, _write_rotating, "no_rope_layers no_rope_layer_interval"),
    only(use_sliding_window=False, sliding_window=None),
    moot("layer_types max_window_layers"),
)
