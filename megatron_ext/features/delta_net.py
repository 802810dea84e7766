"""A GPT's gated delta layers, as in Qwen3-Next, where upstream's own cannot run."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from megatron.core.models.gpt.experimental_attention_variant_module_specs import (
    get_linear_attention_pattern,
)
from megatron.core.transformer import TransformerLayer, build_module

from megatron_ext.feature import Feature, ModelHook
from megatron_ext.kernels.backend import TorchBackend
from megatron_ext.launch.machine import Machine
from megatron_ext.models.builder import GPTConfig
from megatron_ext.rules.support import has_delta_net
from megatron_ext.rules.variants import NOT_WITH_SEPARATE_NORMS, with_separate_norms
from megatron_ext.toolkit.recurrent import (
    choose_delta_kernel,
    delta_kernel_problems,
    shrink_recurrent_layers,
)

if TYPE_CHECKING:
    from megatron_ext.preflight.toy import Toy

_UNSUPPORTED = "multi_latent_attention retro_add_retriever cuda_graph_impl"


class GatedDeltaLayers(Feature):
    name = "gated delta layers"
    switch = "experimental_attention_variant"

    is_ours = False

    def is_on(self) -> bool:
        return has_delta_net(self.args) and not self.args.hybrid_layer_pattern

    def fit(self, machine: Machine) -> None:
        self.is_ours = choose_delta_kernel(self.command, machine)

    def problems(self) -> Iterator[str]:
        command, args = self.command, self.args
        if args.transformer_impl == "local":
            yield f"{self.name} are not supported by --transformer-impl local. Use torch."
        elif self.is_ours:
            yield from delta_kernel_problems(command)
            others = set(NOT_WITH_SEPARATE_NORMS.split()) - {self.switch}
            yield from command.refusing(" ".join([_UNSUPPORTED, *sorted(others)]), self.name)

    def model_config(self, config: GPTConfig) -> GPTConfig:
        if self.is_ours and self.args.transformer_impl == "transformer_engine":
            config = with_separate_norms(config)
        self.kernels = config.kernels
        return config

    def model_hooks(self) -> list[ModelHook]:
        return [self._replace_attention] if self.is_ours else []

    def shrink(self, toy: Toy) -> None:
        shrink_recurrent_layers(toy)
        toy.changes[self.switch] = "gdn"  # The toy's kernels lack only the other variants.
        toy.untried.remove(self.command.spell(self.switch))

    def _replace_attention(self, model: Any) -> None:
        from megatron_ext.models.delta_net import NORM_KEYS, delta_net_spec

        config = model.config
        is_linear = get_linear_attention_pattern(config)
        spec = delta_net_spec(config, TorchBackend(self.kernels))
        for layer in [each for each in model.modules() if isinstance(each, TransformerLayer)]:
            if is_linear[-1 if layer.is_mtp_layer else layer.layer_number - 1]:
                layer.self_attention = build_module(
                    spec, config, layer_number=layer.layer_number, pg_collection=layer.pg_collection
                )
                parts = layer.submodules_config
                parts.sharded_state_dict_keys_map = parts.sharded_state_dict_keys_map | NORM_KEYS
