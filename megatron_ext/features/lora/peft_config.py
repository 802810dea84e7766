"""A PEFT adapter's adapter_config.json. Each key is honoured, refused, or named in a note."""

import math
import re
from collections.abc import Iterator
from typing import Any

CONFIG = "adapter_config.json"

_READ = """
    peft_type task_type base_model_name_or_path revision r lora_alpha use_rslora lora_dropout
    rank_pattern alpha_pattern target_modules target_parameters exclude_modules layers_to_transform
    layers_pattern modules_to_save ensure_weight_tying bias init_lora_weights
"""
# These say how PEFT holds a model, or are the settings of a method that another key turns on.
_WITHOUT_EFFECT = """
    peft_version auto_mapping inference_mode runtime_config fan_in_fan_out megatron_core
    megatron_config qalora_group_size loftq_config eva_config corda_config astra_config
    lora_ga_config
"""
_UNSUPPORTED = """
    use_dora lora_bias layer_replication trainable_token_indices use_qalora alora_invocation_tokens
    use_bdlora arrow_config kasa_config monteclora_config
"""
# Others, such as PiSSA, subtract a part of the adapter from the model, and so fit no plain base.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "nora", "mica")


class PeftConfig:
    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        self.rank = int(values["r"])
        self.dropout = float(values.get("lora_dropout") or 0)
        self.alpha = float(values["lora_alpha"])
        """Such that alpha / rank is the scale, as it is not with `use_rslora`."""
        if self.rank < 1 or not (0 < self.alpha < math.inf and 0 <= self.dropout < 1):
            raise ValueError("r, lora_alpha or lora_dropout is out of range")
        if values.get("use_rslora"):
            self.alpha *= math.sqrt(self.rank)

    def listed(self, key: str) -> list[Any]:
        value = self.values.get(key)
        if value is None:
            return []
        return value if isinstance(value, list) else [value]

    def unsupported(self) -> list[str]:
        keys = [key for key in _UNSUPPORTED.split() if self.values.get(key)]
        if self.values.get("peft_type") != "LORA":
            keys.append("peft_type")
        start = self.values.get("init_lora_weights")
        if (start.lower() if isinstance(start, str) else start) not in _PLAIN_STARTS:
            keys.append("init_lora_weights")
        return keys

    def rank_of(self, module: str) -> int:
        return int(self._by_pattern("rank_pattern", module, self.rank))

    def has_common_scale(self, module: str) -> bool:
        alpha = self._by_pattern("alpha_pattern", module, self.values["lora_alpha"])
        rank = self.rank_of(module)
        scale = alpha / (math.sqrt(rank) if self.values.get("use_rslora") else rank)
        return math.isclose(scale, self.alpha / self.rank)

    def _by_pattern(self, key: str, module: str, default: float) -> float:
        patterns = self.values.get(key) or {}
        found = (patterns[each] for each in patterns if re.fullmatch(rf"(.*\.)?({each})", module))
        return next(found, default)

    def names(self, key: str, module: str) -> bool:
        """Whether a key's regular expression, or its list of endings, takes in a module."""
        value = self.values.get(key) or []
        if isinstance(value, str):
            return bool(re.fullmatch(value, module))
        return any(is_ending(each, module) for each in value)

    def excluding_key(self, module: str, layer: int) -> str | None:
        """The key for which PEFT would leave a linear without an adapter."""
        takes_all = self.values.get("target_modules") in (None, "all-linear")
        if not (takes_all or self.names("target_modules", module)):
            return "target_modules"
        if self.names("exclude_modules", module):
            return "exclude_modules"
        layers = self.listed("layers_to_transform")
        return "layers_to_transform" if layers and layer not in layers else None

    def notices(self, source: str | None) -> Iterator[str]:
        """`source` is where the run's base was imported from."""
        values = self.values
        known = f"{_READ} {_WITHOUT_EFFECT} {_UNSUPPORTED}".split()
        if unknown := [key for key in values if key not in known and values[key]]:
            yield f"these keys are unknown here, and have no effect: {', '.join(unknown)}."
        if values.get("task_type") not in (None, "CAUSAL_LM"):
            yield f"task_type is {values['task_type']}, and this run has a causal language model."
        if values.get("bias", "none") != "none":
            yield f"bias is {values['bias']}, but this run trains no biases."
        if values.get("init_lora_weights") == "mica":
            yield "init_lora_weights is mica, which freezes B, but this run trains both matrices."
        base, revision = values.get("base_model_name_or_path"), values.get("revision")
        if base and (base != source or revision):
            version = f" at revision {revision}" if revision else ""
            yield (
                f"base_model_name_or_path is {base}{version}. Nothing checks that this run's base "
                "has the same weights."
            )


def is_ending(ending: str, name: str) -> bool:
    return f".{name}".endswith(f".{ending}")
