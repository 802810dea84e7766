"""Loading weights that other kernels have saved.

The weights are the same. What differs is which modules keep an `_extra_state`, and some names: one
in the `local` layers, and many in the `torch` format, where they are the modules' own.
"""

import re
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject
from megatron.core.dist_checkpointing.serialization import load_sharded_metadata

from megatron_ext.models.layers import FUSED_NORM_KEYS, LOCAL_MOE_KEY_ALIASES

_EXTRA_STATE = "._extra_state"
_GROUPED_EXPERT = re.compile(r"\.experts\.(linear_fc\d\.(?:weight|bias))(\d+)$")


def accept_local_names(models: list[Any]) -> None:
    """Megatron's loader tries the aliases that any module declares in this way. Saving does not."""
    for model in models:
        model.submodules_config = SimpleNamespace(sharded_state_dict_keys_map=LOCAL_MOE_KEY_ALIASES)


def forgiving_extra_state(step: Path, options: dict[str, Any]) -> dict[str, Any]:
    """`load_checkpoint`'s options, changed so that a module keeps a state that `step` lacks."""
    stored = load_sharded_metadata(str(step))
    earlier: Callable[..., None] | None = options.get("model_sharded_state_dict_modifier")

    def modify(shards: dict[str, Any]) -> None:
        if earlier:
            earlier(shards)
        for name, shard in shards.items():
            if name.endswith(_EXTRA_STATE) and _is_absent(shard, stored):
                shards[name] = LocalNonpersistentObject(shard.data)

    return options | {"model_sharded_state_dict_modifier": modify}


def _is_absent(shard: Any, stored: Container[str]) -> bool:
    return isinstance(shard, ShardedObject) and shard.unique_key not in stored


def unfused_name(name: str) -> str:
    """A weight's name in layers that have each norm and each expert as a module."""
    for alone, fused in FUSED_NORM_KEYS.items():
        name = name.replace(fused, alone)
    return _GROUPED_EXPERT.sub(r".experts.local_experts.\2.\1", name)


@contextmanager
def renaming_weights(models: list[Any]) -> Iterator[set[str]]:
    """For a load in the `torch` format. The set gets the weights that it has under no name."""
    missing: set[str] = set()

    def rename(model: Any, stored: dict[str, Any], *_: Any) -> None:
        own = model.state_dict()
        own_names = {unfused_name(name): name for name in own}
        for name in stored.keys() - own.keys():
            if name.endswith(_EXTRA_STATE):
                del stored[name]
            elif unfused_name(name) in own_names:
                stored[own_names[unfused_name(name)]] = stored.pop(name)
        for name in own.keys() - stored.keys():
            if name.endswith(_EXTRA_STATE):
                stored[name] = own[name]
        missing.update(dict(model.named_parameters()).keys() - stored.keys())

    with ExitStack() as hooks:
        for model in models:
            hooks.enter_context(model.register_load_state_dict_pre_hook(rename))
        yield missing
