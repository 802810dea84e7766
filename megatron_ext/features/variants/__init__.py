"""Parts of Gemma's, OLMo's and other families' layers that Megatron lacks, on any kernels."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerLayer

from megatron_ext.feature import Feature, ModelHook
from megatron_ext.features.variants import parts
from megatron_ext.models.builder import GPTConfig
from megatron_ext.rules.variants import (
    NOT_WITH_SEPARATE_NORMS,
    VariantOptions,
    variants_of,
    with_separate_norms,
)

if TYPE_CHECKING:
    from megatron_ext.convert.exporting import Export

# These build other layers, or call a layer's parts past the layer.
_UNSUPPORTED = """
    spec hybrid_layer_pattern retro_add_retriever cuda_graph_impl overlap_moe_expert_parallel_comm
    enable_mhc_connections wide_residual_num_streams moe_shortcut_connection
"""
_NOT_WITH = {
    "qk_norm_across_heads": "multi_latent_attention qk_l2_norm layernorm_zero_centered_gamma",
    "tanh_geglu": "swiglu quick_geglu squared_relu num_experts use_te_activation_func",
    "attention_scale_channels": "multi_latent_attention use_mup",
    "window_rotary_base": "multi_latent_attention mtp_num_layers",
    "longrope_factors": "multi_latent_attention use_rope_scaling window_rotary_base",
    "norm_placement": "mtp_num_layers fine_grained_activation_offloading",
}


class Variants(Feature):
    name = "variants of the layers"
    options = VariantOptions

    def is_on(self) -> bool:
        return bool(variants_of(self.args))

    def describe(self, args: Namespace | None) -> dict[str, Any]:
        return variants_of(args)

    @property
    def has_own_activations(self) -> bool:  # type: ignore[override]
        return self.args.norm_placement == "around"

    @property
    def _splits_norms(self) -> bool:
        is_on_te = self.args.transformer_impl == "transformer_engine"
        return is_on_te and self.args.norm_placement == "after"

    def problems(self) -> Iterator[str]:
        command, args = self.command, self.args
        chosen = variants_of(args)
        if chosen.keys() != {"latent_yarn_beta_fast"}:  # That one is a setting of upstream's.
            yield from command.refusing(_UNSUPPORTED, command.spell(next(iter(chosen))))
        if self._splits_norms:
            yield from command.refusing(NOT_WITH_SEPARATE_NORMS, command.spell("norm_placement"))
        first = (args.longrope_lengths or [math.inf])[0]
        if (args.seq_length or 0) > first >= (args.max_position_embeddings or 0):
            yield (
                f"{command.spell('seq_length')} needs LongRoPE's long factors. Pass "
                f"--max-position-embeddings {args.seq_length}, which brings them."
            )
        needs = self._needs()
        for dest in chosen:
            yield from command.refusing(_NOT_WITH.get(dest, ""), command.spell(dest))
            is_met, need = needs.get(dest, (True, ""))
            if not is_met:
                yield f"{command.spell(dest)} needs {need}."

    def _needs(self) -> dict[str, tuple[Any, str]]:
        """By dest: whether the run has what it needs, and what that is."""
        args = self.args
        is_rms = args.normalization.endswith("RMSNorm")
        groups = args.num_query_groups if args.group_query_attention else args.num_attention_heads
        has_whole_groups = (groups or 1) >= args.tensor_model_parallel_size
        channels = args.kv_channels or (args.hidden_size or 0) // (args.num_attention_heads or 1)
        turned = int(channels * args.rotary_percent)
        has_all_factors = len(args.longrope_factors or ()) == turned
        return {
            "longrope_lengths": (args.longrope_factors, "--longrope-factors"),
            "longrope_factors": (
                args.longrope_lengths
                and args.position_embedding_type == "rope"
                and has_all_factors,
                f"{turned} values, --longrope-lengths and --position-embedding-type rope",
            ),
            "norm_placement": (is_rms, "--normalization RMSNorm"),
            "qk_norm_across_heads": (
                is_rms and args.qk_layernorm and has_whole_groups,
                "--qk-layernorm, RMSNorm, and a query group for each tensor-parallel rank",
            ),
            "window_rotary_base": (
                args.window_size and args.position_embedding_type == "rope",
                "--window-size and --position-embedding-type rope",
            ),
            "latent_yarn_beta_fast": (args.multi_latent_attention, "--multi-latent-attention"),
            "plain_delta_norm": (args.linear_attention_freq, "gated delta layers"),
        }

    def model_config(self, config: GPTConfig) -> GPTConfig:
        args, transformer = self.args, config.transformer
        if args.tanh_geglu:  # Megatron's fused kernel for it is the tanh approximation.
            transformer.activation_func = F.gelu
            transformer.gated_linear_unit = transformer.bias_activation_fusion = True
        if args.attention_scale_channels:
            transformer.softmax_scale = args.attention_scale_channels**-0.5
        if args.latent_yarn_beta_fast:
            transformer.beta_fast = args.latent_yarn_beta_fast
        return with_separate_norms(config) if self._splits_norms else config

    def model_hooks(self) -> list[ModelHook]:
        return [self._change]

    def for_export(self, export: Export) -> None:
        first = (export.model.longrope_lengths or [math.inf])[0]
        if export.model.max_position_embeddings > first:
            export.caveats.append(
                "the run had LongRoPE's long factors for every text. transformers takes the short "
                f"ones for a text of up to {first} tokens, and then computes something else."
            )

    def _change(self, model: Any) -> None:
        args = self.args
        for module in list(model.modules()):  # A critic is a second GPT inside the first.
            if isinstance(module, TransformerLayer):
                self._change_layer(module)
            elif isinstance(module, LanguageModelEmbedding) and args.scale_embedding:
                parts.scale_output(module, args.hidden_size**0.5)
            elif isinstance(module, GPTModel) and args.window_rotary_base:
                parts.add_window_rotary(module, args.window_rotary_base)
            elif isinstance(module, GPTModel) and args.longrope_factors:
                is_long = args.max_position_embeddings > args.longrope_lengths[0]
                parts.use_longrope(module, args.longrope_factors, args.longrope_lengths, is_long)

    def _change_layer(self, layer: Any) -> None:
        args, attention = self.args, layer.self_attention
        if args.norm_placement != "before":
            parts.add_output_norms(layer)
        if args.norm_placement == "after":
            parts.remove_input_norms(layer)
        if args.qk_norm_across_heads and hasattr(attention, "q_layernorm"):
            parts.widen_qk_norms(attention)
        if args.plain_delta_norm and hasattr(attention, "out_norm"):
            parts.make_plain(attention.out_norm)
