"""The model that a caller of `pretrain()` builds, as one more feature of the run."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.multi_token_prediction import get_mtp_num_layers_to_build
from megatron.training.models.gpt import GPTModelBuilder

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.run_options import mtp_has_own_tables
from megatron_ext.errors import UsageError, reporting_mistakes
from megatron_ext.feature import Feature, ModelHook
from megatron_ext.launch.machine import Machine
from megatron_ext.models.builder import GPTConfig

# What only our own builder can do.
_UNSUPPORTED = "parallel_linear_impl recompute_mtp_norm recompute_mtp_layer"


class BuiltByCaller(Feature):
    """Checkpoints say who built the model, since other commands would build a plain GPT."""

    name = "a model of your own"

    def __init__(self, command: Command, code: Any) -> None:
        super().__init__(command)
        code = getattr(code, "func", code)  # A provider is often a partial.
        self.origin = f"{code.__module__}.{getattr(code, '__qualname__', type(code).__name__)}"

    def is_on(self) -> bool:
        return True

    def model_hooks(self) -> list[ModelHook]:
        return [_require_depths] if self.args.mtp_num_layers else []

    def stored(self) -> dict[str, Any]:
        return {"built_by": self.origin}


class CallersModel(BuiltByCaller):
    def __init__(self, command: Command, builder: Any, provider: Callable[..., Any] | None) -> None:
        super().__init__(command, builder or provider)
        if builder and provider:
            raise TypeError("give model_builder or model_provider, not both")
        self.builder = builder or _builder_around(provider)

    def fit(self, machine: Machine) -> None:
        if self.args.transformer_impl == "torch":  # Its batches are for our attention.
            self.command.set_default(transformer_impl="local")

    def problems(self) -> Iterator[str]:
        yield from self.command.refusing(_UNSUPPORTED, self.name)
        if self.args.transformer_impl == "torch":
            yield f"{self.name} has its own layers. Leave --transformer-impl torch out."
        if mtp_has_own_tables(self.args):
            yield f"{self.name} needs --share-mtp-embedding-and-output-weight."
        if self.command.task.is_on() and not self.command.task.packs_documents:
            yield f"{self.name} does not support {self.command.task.name}, which has its own."

    def model_config(self, config: GPTConfig) -> GPTConfig:
        builder = self.builder

        class CallersConfig(GPTConfig):
            def get_builder_cls(self) -> Any:
                return builder

        return CallersConfig.extending(config)


def _require_depths(model: Any) -> None:
    if not isinstance(model, GPTModel) or model.mtp_process:
        return
    if get_mtp_num_layers_to_build(model.config, model.vp_stage):
        with reporting_mistakes():  # Here, since a script has nothing that would.
            raise UsageError(
                "the flags ask for multi-token prediction, but your model has no depths. Give "
                "GPTModel the mtp_block_spec of get_gpt_mtp_block_spec."
            )


def _builder_around(provider: Any) -> type:
    """With a builder, unlike with a provider, Megatron also runs the other features' hooks."""
    parameters = inspect.signature(provider).parameters
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())

    class ProviderBuilder(GPTModelBuilder):
        def build_model(self, pg_collection: Any, **place: Any) -> Any:
            offered = place | {
                "config": self._model_config.transformer,
                "pg_collection": pg_collection,
            }
            return provider(**{k: v for k, v in offered.items() if takes_any or k in parameters})

    return ProviderBuilder
