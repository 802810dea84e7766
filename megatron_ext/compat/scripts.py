"""The patches under a user's own script, which calls Megatron's functions itself.

The script has imported those functions before it asks us to parse, so replacing them would change
nothing. Each patch instead replaces something that such a function looks up as it runs.
"""

import functools
import inspect
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from megatron_ext.compat.patch import Patch


def _before(step: Callable[..., None]) -> Callable[[Any], Any]:
    def replace(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            step(*arguments, **options)
            return original(*arguments, **options)

        return call

    return replace


def on_validation(step: Callable[[Namespace], None]) -> Patch:
    return Patch(
        "script-validation",
        "validate_args knows neither our flags nor this machine. This is the first that it calls.",
        "megatron.training.arguments:validate_model_config_args_from_heterogeneous_config",
        _before(step),
    )


def with_choices(choices: Mapping[tuple[str, str], str]) -> Patch:
    """`choices` has, for a field and a value of ours, the value of upstream's that it builds on."""

    def translate(config: Any) -> None:
        for (name, ours), upstreams in choices.items():
            if getattr(config, name) == ours:
                setattr(config, name, upstreams)

    return Patch(
        "script-choices",
        "A config that is made from the arguments takes our kernels and norm for unknown ones.",
        "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__",
        _before(translate),
    )


def with_tokenizers(kinds: Sequence[str], build: Callable[[Any], Any]) -> list[Patch]:
    """Upstream's `build_tokenizer` has a library for each of its kinds, and `None` for these."""

    def replace(factory: Any) -> Any:
        def from_pretrained(**options: Any) -> Any:
            if options["metadata_path"] == {"library": None}:
                return build(sys._getframe(1).f_locals["args"])
            return factory.from_pretrained(**options)

        return SimpleNamespace(from_pretrained=from_pretrained)

    reason = "build_tokenizer refuses any type but its own."
    module = "megatron.core.tokenizers.utils.build_tokenizer"
    return [
        Patch(
            "script-tokenizer", reason, f"{module}:SUPPORTED_TOKENIZERS", lambda own: [*own, *kinds]
        ),
        Patch("script-tokenizer", reason, f"{module}:MegatronTokenizer", replace),
    ]


def on_pretrain(step: Callable[[dict[str, Any]], Any]) -> Patch:
    """`step` is given the arguments of `pretrain()`, and returns the callbacks to use."""

    def replace(normalize: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def call(callbacks: Any) -> Any:
            caller = sys._getframe(1)
            is_start = caller.f_code.co_name == "pretrain"  # The loop calls it again.
            return normalize(step(dict(caller.f_locals)) if is_start else callbacks)

        return call

    return Patch(
        "script-start",
        "Nothing tells of a call of pretrain(). This is the first of its module that it calls.",
        "megatron.training.training:normalize_callbacks",
        replace,
    )


def on_finish(step: Callable[[], None]) -> Patch:
    return Patch(
        "script-end",
        "No callback follows the last validation and save. This is the last that a run calls.",
        "megatron.training.one_logger_utils:finish",
        _before(step),
    )


def with_arguments(target: str, change: Callable[[dict[str, Any]], None]) -> Patch:
    """`change` edits, by name, the arguments with which Megatron calls one of its functions."""

    def replace(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            bound = inspect.signature(original).bind(*arguments, **options)
            bound.apply_defaults()
            change(bound.arguments)
            return original(*bound.args, **bound.kwargs)

        return functools.wraps(original)(call)

    reason = "The script passes pretrain() nothing of ours: no store, embedding ranks or hooks."
    return Patch("script-arguments", reason, f"megatron.training.{target}", replace)
