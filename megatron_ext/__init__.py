"""Run Megatron-LM launch scripts on today's megatron-core, on a cluster or a laptop."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_ext.api import parse_and_validate_args, parse_args, pretrain
    from megatron_ext.arguments.options import Options, option
    from megatron_ext.arguments.removal import remove_original_params
    from megatron_ext.feature import Feature
    from megatron_ext.features.retro.config import RetroConfig
    from megatron_ext.registry import register_feature, register_optimizer, register_tokenizer

__version__ = "0.1.0"
__all__ = [
    "Feature",
    "Options",
    "RetroConfig",
    "option",
    "parse_and_validate_args",
    "parse_args",
    "pretrain",
    "register_feature",
    "register_optimizer",
    "register_tokenizer",
    "remove_original_params",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "RetroConfig":
        importlib.import_module("megatron_ext.compat.imports").import_megatron()
        return importlib.import_module("megatron_ext.features.retro.config").RetroConfig
    homes = ("api", "registry", "feature", "arguments.options")
    modules = (vars(importlib.import_module(f"{__name__}.{home}")) for home in homes)
    return next(module[name] for module in modules if name in module)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
