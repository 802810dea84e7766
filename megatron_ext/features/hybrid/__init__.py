"""Hybrid models, whose layers are Mamba, attention, MLPs or experts by --hybrid-layer-pattern.

Upstream's own config and builder make the model. This gives the ways to spell a pattern one form,
and finds beforehand what upstream would find only while building it on the cluster.
"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from megatron.core.models.hybrid.hybrid_layer_allocation import (
    Symbols,
    get_hybrid_total_layer_count,
    parse_hybrid_pattern,
    pattern_from_ratios,
)

from megatron_ext.arguments.options import InToy, Options, option
from megatron_ext.errors import Problem, UsageError
from megatron_ext.feature import Feature, ModelHook
from megatron_ext.features.hybrid.from_gpt import starting_from_a_gpt
from megatron_ext.features.hybrid.loss import fuse_the_loss
from megatron_ext.job.model_config import choose_kernels
from megatron_ext.kernels.backend import TorchBackend
from megatron_ext.launch.machine import Machine
from megatron_ext.models.gpt import let_experts_add_biases
from megatron_ext.rules.layout import PIPELINE_SHAPES
from megatron_ext.rules.upstream import as_usage_error
from megatron_ext.rules.variants import MAMBA_SIZES
from megatron_ext.toolkit.adapters import AdapterFeature
from megatron_ext.toolkit.recurrent import (
    choose_delta_kernel,
    delta_kernel_problems,
    shrink_recurrent_layers,
)

if TYPE_CHECKING:
    from megatron_ext.convert.exporting import Export
    from megatron_ext.job.inputs import Inputs
    from megatron_ext.preflight.toy import Toy

_PATTERN = "hybrid_layer_pattern"
_SPELLINGS = (_PATTERN, "hybrid_override_pattern")
_RATIOS = ("hybrid_attention_ratio", "hybrid_mlp_ratio")
_SPEC_MODULES = (
    "megatron.core.models.hybrid.hybrid_layer_specs",
    "megatron.core.models.mamba.mamba_layer_specs",
)
_DEFAULT_SPECS = ("hybrid_stack_spec", "mamba_stack_spec")
_ORDINARY = Symbols.ATTENTION + Symbols.MLP + Symbols.MOE + Symbols.MAMBA
_IN_TORCH_LAYERS = _ORDINARY + Symbols.GDN
_SEPARATORS = Symbols.PIPE + Symbols.MTP_SEPARATOR
# By symbol: the module that its layer imports, and the package that has it.
_LIBRARIES = {
    Symbols.MAMBA: ("mamba_ssm", "mamba-ssm"),
    Symbols.GDN: ("fla", "flash-linear-attention"),
    Symbols.KDA: ("fla", "flash-linear-attention"),
}
# Only upstream's Mamba has these.
_NOT_IN_OUR_MAMBA = """
    context_parallel_size mamba_training_ssm_states_dtype mamba_kernel_backend cuda_graph_impl
"""
# These work through a GPT's class or its layers.
_ONLY_FOR_A_GPT = """
    num_nextn_predict_layers recompute_mtp_norm recompute_mtp_layer parallel_linear_impl
    overlap_moe_expert_parallel_comm heterogeneous_layers_config_path use_rope_scaling
    cross_entropy_mxfp8_grad
"""


@dataclass
class HybridOptions(Options):
    """How Mamba scripts up to megatron-core 0.16 gave their pattern."""

    hybrid_attention_ratio: float | None = option(None, at_least=0, at_most=1, toy=InToy.DROPPED)
    """The share of --num-layers that is attention, in place of --hybrid-layer-pattern."""

    hybrid_mlp_ratio: float | None = option(None, at_least=0, at_most=1, toy=InToy.DROPPED)
    """The share that is MLPs. The other layers are Mamba."""


class Hybrid(Feature):
    name = "hybrid models"
    options = HybridOptions
    switch = _PATTERN

    machine: Machine

    def is_on(self) -> bool:
        has_pattern = any(getattr(self.args, dest) is not None for dest in _SPELLINGS)
        has_ratios = any(getattr(self.args, dest) for dest in _RATIOS)
        return has_pattern or has_ratios or self._has_hybrid_spec()

    def _has_hybrid_spec(self) -> bool:
        return bool(self.args.spec) and self.args.spec[0] in _SPEC_MODULES

    @property
    def kinds(self) -> list[str]:
        """The symbols of its layers, in the order of their first use."""
        pattern = self.args.hybrid_layer_pattern or ""
        return [symbol for symbol in dict.fromkeys(pattern) if symbol not in _SEPARATORS]

    def restore(self, stored: Namespace) -> None:
        for dest, value in self.describe(stored).items():
            has_stages = self.args.pipeline_model_parallel_size > 1
            if not (dest == _PATTERN and has_stages):  # Those keep the stored pattern's pipes.
                self.command.inherit(dest, value)

    def adapt(self) -> None:
        args = self.args
        for dest in _SPELLINGS:
            if getattr(args, dest) == "":  # As an unset shell variable gives.
                problem = Problem(f"{self.command.spell(dest)} has no layer.", dest)
                self.command.drop(dest)
                raise UsageError(problem)
        typed = [dest for dest in _SPELLINGS if self.command.user_wrote(dest)]
        if not args.hybrid_layer_pattern or typed == ["hybrid_override_pattern"]:
            self._pattern_from_older_flags()
        elif ratios := [self.command.spell(dest) for dest in _RATIOS if getattr(args, dest)]:
            raise UsageError(f"{ratios[0]} and {self.command.spell(_PATTERN)} conflict. Keep one.")
        self._append_older_mtp_pattern()
        pattern = args.hybrid_layer_pattern
        try:
            depths = parse_hybrid_pattern(pattern).mtp_num_depths
        except ValueError as error:
            raise UsageError(
                Problem(f"{self.command.spell(_PATTERN)}: {error}", _PATTERN)
            ) from None
        layers = get_hybrid_total_layer_count(pattern)
        if not layers:
            raise UsageError(Problem(f"{self.command.spell(_PATTERN)} has no layer.", _PATTERN))
        # Upstream derives these too, but only after our rules have read them.
        self._follow_pattern("num_layers", layers)
        if depths:
            self._follow_pattern("mtp_num_layers", depths)
        if Symbols.MLA_ATTENTION.intersection(pattern):
            args.multi_latent_attention = True

    def _pattern_from_older_flags(self) -> None:
        args = self.args
        shares = [getattr(args, dest) or 0.0 for dest in _RATIOS]
        if args.hybrid_override_pattern:
            pattern = args.hybrid_override_pattern
            self.command.drop("hybrid_override_pattern")
        elif not args.num_layers or sum(shares) > 1:
            raise UsageError(
                "a hybrid model needs --hybrid-layer-pattern, or --num-layers and ratios that add "
                "up to 1 at most."
            )
        else:
            with as_usage_error(self.command):
                pattern = pattern_from_ratios(args.num_layers, *shares)
        self.command.override(_PATTERN, pattern)
        self.command.notices.append(f"this hybrid model is now {self.command.spell(_PATTERN)}.")

    def _append_older_mtp_pattern(self) -> None:
        args = self.args
        stack, depth = args.hybrid_layer_pattern, args.mtp_hybrid_override_pattern
        if depth and args.mtp_num_layers and Symbols.MTP_SEPARATOR not in stack:
            parts = [stack, *[depth] * args.mtp_num_layers]
            self.command.override(_PATTERN, Symbols.MTP_SEPARATOR.join(parts))
            self.command.drop("mtp_hybrid_override_pattern")

    def _follow_pattern(self, dest: str, value: int) -> None:
        if getattr(self.args, dest) not in (None, value):
            self.command.notices.append(
                f"{self.command.spell(dest)} gives way to the pattern, which has {value}."
            )
        setattr(self.args, dest, value)

    def fit(self, machine: Machine) -> None:
        args = self.args
        self.machine = machine
        if args.transformer_impl == "local":  # With a --spec, it is also the default without TE.
            has_te = machine.transformer_engine and args.device != "cpu"
            args.transformer_impl = "transformer_engine" if has_te else "torch"
            if self.command.given("transformer_impl"):
                self.command.notices.append(
                    f"a hybrid model has no local layers, and runs on {args.transformer_impl}."
                )
        is_default = self._has_hybrid_spec() and args.spec[-1] in _DEFAULT_SPECS
        if args.transformer_impl == "torch" and is_default:
            self.command.drop("spec")
        if args.transformer_impl == "torch" and Symbols.GDN in self.kinds:
            choose_delta_kernel(self.command, machine)
        is_on_gpu = args.transformer_impl == "torch" and args.device == "cuda"
        if is_on_gpu and Symbols.MAMBA in self.kinds and not machine.has("mamba_ssm"):
            self.command.notices.append("with mamba-ssm, the Mamba layers would be faster.")
        if self.command.changed("moe_layer_freq"):
            self.command.notices.append(
                "--moe-layer-freq has no effect: the pattern's E says that."
            )
            self.command.drop("moe_layer_freq")
        if args.num_experts and Symbols.MOE not in self.kinds:
            self.command.notices.append("--num-experts has no effect without an E in the pattern.")
        # Upstream's spec for Transformer Engine always groups the experts.
        is_grouped_anyway = args.transformer_impl != "torch" and not args.moe_grouped_gemm
        for dest, is_ignored in (
            ("moe_grouped_gemm", is_grouped_anyway),
            ("fp8_output_proj", args.fp8_output_proj),
        ):
            if is_ignored and self.command.given(dest):
                self.command.notices.append(
                    f"{self.command.spell(dest)} has no effect in a hybrid model."
                )
                self.command.drop(dest)

    def problems(self) -> Iterator[str]:
        command = self.command
        if not self.args.hybrid_layer_pattern:
            return
        for feature in command.active:
            if feature is not self and _extends_a_gpt(feature):
                yield f"a hybrid model does not support {feature.name}. Use a GPT."
        yield from command.refusing(_ONLY_FOR_A_GPT, "a hybrid model")
        if self.args.normalization == "LightopRMSNorm":
            yield "a hybrid model does not support LightopRMSNorm. Use RMSNorm."
        yield from self._lacking_kernels()
        yield from self._attention_of_another_kind()
        yield from self._unbuildable()
        if Symbols.MAMBA in self.kinds:
            yield from self._unsplittable_heads()

    def _lacking_kernels(self) -> Iterator[str]:
        command, args = self.command, self.args
        pattern = command.spell(_PATTERN)
        is_ours = args.transformer_impl == "torch" or command.is_only_planned
        for symbol in self.kinds:
            module, package = _LIBRARIES.get(symbol, (None, None))
            if is_ours and symbol not in _IN_TORCH_LAYERS:
                needs = "a GPU with Transformer Engine" + (f", and {package}" if package else "")
                yield (
                    f"{pattern}: its {symbol} layers need {needs}. --transformer-impl torch has "
                    f"only {' '.join(_IN_TORCH_LAYERS)}."
                )
            elif not is_ours and module and not self.machine.has(module):
                slower = ", or use --transformer-impl torch" if symbol in _IN_TORCH_LAYERS else ""
                yield f"{pattern}: its {symbol} layers need {package}. Install it with pip{slower}."
        if args.transformer_impl == "torch" and Symbols.GDN in self.kinds:
            yield from delta_kernel_problems(command)
        if args.transformer_impl == "torch" and Symbols.MAMBA in self.kinds:
            yield from command.refusing(_NOT_IN_OUR_MAMBA, "Mamba on --transformer-impl torch")
        # Upstream's MTP loss cannot read our documents' ids.
        if args.transformer_impl == "torch" and args.mtp_num_layers:
            masks = "reset_attention_mask dataloader_inter_document_masking sft"
            subject = "MTP in a hybrid model on --transformer-impl torch"
            yield from self.command.refusing(masks, subject)

    def _attention_of_another_kind(self) -> Iterator[str]:
        """In a GPT these flags choose the attention. Here only the pattern does."""
        args = self.args
        if args.multi_latent_attention and Symbols.ATTENTION in self.kinds:
            yield (
                f"{self.command.spell(_PATTERN)}: in a model with latent attention, * would be "
                "plain attention without RoPE. Write + for latent attention."
            )
        if args.experimental_attention_variant and set(self.kinds) <= set(_ORDINARY):
            yield (
                f"{self.command.spell('experimental_attention_variant')} would reach no layer of "
                f"{self.command.spell(_PATTERN)}. Put its symbol in the pattern."
            )

    def _unbuildable(self) -> Iterator[str]:
        args = self.args
        pattern = self.command.spell(_PATTERN)
        stack, _, depths = args.hybrid_layer_pattern.partition(Symbols.MTP_SEPARATOR)
        if Symbols.MOE in self.kinds and not args.num_experts:
            yield f"{pattern} has experts, and so needs --num-experts."
        if args.mtp_num_layers and not depths:
            yield f"{pattern} must end in the layers of each MTP depth, as in M*M*/M*."
        stages = args.pipeline_model_parallel_size
        is_even = not (
            args.decoder_first_pipeline_num_layers or args.decoder_last_pipeline_num_layers
        )
        if Symbols.PIPE not in stack and is_even and len(stack) % stages:
            yield f"{pattern} cannot be cut into {stages} equal stages. Put a | between them."
        if args.tp_comm_overlap and (depths or Symbols.MLA_ATTENTION.intersection(stack)):
            yield "--tp-comm-overlap does not support a hybrid model's latent attention or MTP."
        whole_sequences = args.tensor_model_parallel_size > 1 and not args.sequence_parallel
        if args.multi_latent_attention and whole_sequences and not args.skip_train:
            yield (
                "with tensor parallelism, a hybrid model's latent attention needs "
                "--sequence-parallel, or its rotary key gets a wrong gradient."
            )
        if args.context_parallel_size > 1:  # Our batches are shared out in one order.
            layouts = "linear_cp_layout attention_cp_layout"
            yield from self.command.refusing(layouts, "context parallelism in a hybrid model")
        if self._cannot_save() and (args.save or args.load or args.pretrained_checkpoint):
            yield (
                "megatron-core 0.21 cannot save or load a hybrid model with MTP and tied "
                "embeddings on several stages. Pass --untie-embeddings-and-output-weights."
            )

    def _cannot_save(self) -> bool:
        args = self.args
        is_tied = not args.untie_embeddings_and_output_weights
        return bool(is_tied and args.mtp_num_layers and args.pipeline_model_parallel_size > 1)

    def _unsplittable_heads(self) -> Iterator[str]:
        args = self.args
        if not args.hidden_size:
            return
        for dest in MAMBA_SIZES:
            if getattr(args, dest) is not None and getattr(args, dest) < 1:
                yield f"{self.command.spell(dest)} must be at least 1."
                return
        # Mamba's inner width is twice the model's.
        heads, spare = divmod(2 * args.hidden_size, args.mamba_head_dim)
        if spare and not args.mamba_num_heads:
            yield f"{self.command.spell('mamba_head_dim')} must divide twice --hidden-size."
            return
        heads = args.mamba_num_heads or heads
        groups = args.mamba_num_groups
        ranks = args.tensor_model_parallel_size
        if heads % groups or groups % ranks or heads % (ranks * args.context_parallel_size):
            yield (
                f"Mamba's {heads} heads must divide among {self.command.spell('mamba_num_groups')} "
                "and among the tensor- and context-parallel ranks, and its groups among the "
                f"{ranks} tensor-parallel ranks."
            )

    def open_files(self, inputs: Inputs) -> Iterator[str]:
        checkpoint = inputs.checkpoint
        stored = checkpoint and checkpoint.args
        if checkpoint and stored and not any(getattr(stored, dest, None) for dest in _SPELLINGS):
            yield from starting_from_a_gpt(self.command, inputs.configs.config, checkpoint)

    def model_config(self, config: Any) -> Any:
        if self.args.transformer_impl == "torch":
            from megatron_ext.features.hybrid.layers import stack_spec

            backend = TorchBackend(choose_kernels(self.args, self.machine))
            config.hybrid_stack_spec = stack_spec(config.transformer, backend)
        return config

    def model_hooks(self) -> list[ModelHook]:
        hooks: list[ModelHook] = [let_experts_add_biases] if self.args.add_bias_linear else []
        if choose_kernels(self.args, self.machine).fused_loss:
            hooks.append(fuse_the_loss)
        return hooks

    def describe(self, args: Namespace | None) -> dict[str, Any]:
        pattern = getattr(args, _PATTERN, None)
        if not pattern:
            return {}
        sizes = [dest for dest in MAMBA_SIZES if Symbols.MAMBA in pattern and hasattr(args, dest)]
        # The pipes are the layout's, and may change from one run to the next.
        return {_PATTERN: pattern.replace(Symbols.PIPE, "")} | {
            dest: getattr(args, dest) for dest in sizes
        }

    def for_export(self, export: Export) -> None:
        """What only the layout or the kernels have chosen is no part of the model."""
        model = export.model
        if model.hybrid_layer_pattern:
            model.hybrid_layer_pattern = model.hybrid_layer_pattern.replace(Symbols.PIPE, "")
            model.mamba_num_heads = (
                model.mamba_num_heads or 2 * model.hidden_size // model.mamba_head_dim
            )
            if model.spec and model.spec[-1] in _DEFAULT_SPECS:
                model.spec = None

    def shrink(self, toy: Toy) -> None:
        """Each stage gets one layer of each kind that a CPU has."""
        kept = "".join(kind for kind in self.kinds if kind in _IN_TORCH_LAYERS)
        if lacking := [kind for kind in self.kinds if kind not in kept]:
            toy.untried.append(f"the hybrid model's {' and '.join(lacking)} layers")
        toy.leave_out("multi_latent_attention mamba_training_ssm_states_dtype mamba_kernel_backend")
        if {Symbols.MAMBA, Symbols.GDN} & set(kept):
            shrink_recurrent_layers(toy)
        layers = kept or Symbols.ATTENTION
        depths = [layers] * min(2, self.args.mtp_num_layers or 0)
        if depths and self.command.task.packs_documents:  # The torch kernels cannot do both.
            toy.untried.append("the hybrid model's MTP")
            toy.changes["mtp_num_layers"] = None
            depths = []
        stack = Symbols.PIPE.join([layers] * toy.chunks)
        toy.set_layers(len(layers) * toy.chunks)
        other_spellings = "moe_layer_freq hybrid_override_pattern mtp_hybrid_override_pattern"
        toy.changes |= dict.fromkeys(f"{other_spellings} {PIPELINE_SHAPES}".split())
        toy.changes[_PATTERN] = Symbols.MTP_SEPARATOR.join([stack, *depths])
        if self._cannot_save():
            toy.go_without_saving("with tied embeddings")


def _extends_a_gpt(feature: Feature) -> bool:
    """Whether it builds a model of its own class, or adds weights other than adapters."""
    kind = type(feature)
    adds_weights = kind.owns is not Feature.owns and not isinstance(feature, AdapterFeature)
    return kind.model_config is not Feature.model_config or adds_weights
