"""The config that Megatron's `pretrain()` is handed."""

import dataclasses
from argparse import Namespace
from typing import Any

from megatron.core.transformer.multi_token_prediction import get_mtp_ranks
from megatron.training.config import PretrainConfigContainer

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import mtp_has_own_tables
from megatron_ext.checkpoints.frozen_base import has_add_ons, has_frozen_base
from megatron_ext.features.lora.adapters import LoRASettings
from megatron_ext.features.ptuning.model import PromptSettings
from megatron_ext.features.retro.task import retro_config
from megatron_ext.kernels.backend import Kernels
from megatron_ext.kernels.tiled import beats_torch_kernel
from megatron_ext.launch.machine import Machine
from megatron_ext.models.builder import GPTConfig
from megatron_ext.models.mtp import MTPSettings
from megatron_ext.rules.support import NEED_LOGITS


def choose_compilation(command: Command, machine: Machine) -> None:
    args = command.args
    if args.compile and (lacking := machine.missing_compiler(args.device)):
        command.notices.append(f"found no {lacking}, so the kernels run uncompiled, and slower.")
        args.compile = False


def choose_kernels(args: Namespace, machine: Machine) -> Kernels:
    if args.transformer_impl not in ("torch", "transformer_engine"):
        return Kernels()
    ours = args.transformer_impl == "torch"
    needs_logits = any(getattr(args, dest) for dest in NEED_LOGITS)
    return Kernels(
        fused_attention=ours,
        tiled_attention=ours and args.device == "cpu" and args.compile and beats_torch_kernel(),
        fused_loss=ours and not needs_logits,
        lightop_norm=args.normalization == "LightopRMSNorm" and machine.has("lightop"),
        linears=args.parallel_linear_impl,
        flux_transposes_weight=args.parallel_linear_impl == "flux" and args.flux_transpose_weight,
    )


def with_our_model(
    config: PretrainConfigContainer, args: Namespace, machine: Machine
) -> PretrainConfigContainer:
    """Upstream's config stays untouched unless the run needs something of ours."""
    kernels, mtp = choose_kernels(args, machine), MTPSettings()
    if args.mtp_num_layers:
        mtp = MTPSettings(
            mtp_has_own_tables(args), args.recompute_mtp_norm, args.recompute_mtp_layer
        )
    is_extended = args.retro_add_retriever or (kernels, mtp) != (Kernels(), MTPSettings())
    drops_query_norm = gets_query_norm(args) and not kernels.change_the_layers and not args.spec
    if is_extended or drops_query_norm or _upstreams_model_fails(args) or has_add_ons(args):
        settings = {f.name: getattr(config.model, f.name) for f in dataclasses.fields(config.model)}
        if args.retro_add_retriever:
            settings["transformer"] = retro_config(config.model.transformer, args)
            settings["frozen_base"] = args.retro_freeze_base
        if has_add_ons(args):
            settings |= _add_on_settings(args)
        config.model = GPTConfig(
            **settings, kernels=kernels, mtp=mtp, drops_query_norm=drops_query_norm
        )
    return config


def _upstreams_model_fails(args: Namespace) -> bool:
    is_tied = not args.untie_embeddings_and_output_weights
    cannot_save = is_tied and args.mtp_num_layers and args.pipeline_model_parallel_size > 1
    whole_sequences = args.tensor_model_parallel_size > 1 and not args.sequence_parallel
    loses_rotary_gradient = args.multi_latent_attention and whole_sequences
    is_grouped = args.moe_grouped_gemm and args.transformer_impl == "transformer_engine"
    cannot_add_biases = args.num_experts and args.add_bias_linear and not is_grouped
    return bool(cannot_save or loses_rotary_gradient or cannot_add_biases)


def gets_query_norm(args: Namespace) -> bool:
    """Whether upstream's layers would put a norm before this model's query projection."""
    has_latent_norms = getattr(args, "multi_latent_attention", False) and args.qk_layernorm
    return bool(has_latent_norms and not args.q_lora_rank)


def _add_on_settings(args: Namespace) -> dict[str, Any]:
    settings: dict[str, Any] = {"frozen_base": has_frozen_base(args)}
    if args.lora_rank:
        sizes = args.lora_rank, args.lora_alpha, args.lora_dropout
        settings["lora"] = LoRASettings(*sizes, args.lora_targets, args.seed)
    if prompt := getattr(args, "prompt_tuning", None):
        tokens = prompt["template"].count(prompt["pseudo_token"])
        settings["prompt"] = PromptSettings(tokens, prompt["layers"], prompt["dropout"])
    return settings


def embedding_ranks(config: PretrainConfigContainer, stages: list[int]) -> list[int]:
    """The pipeline stages that hold a copy of the embedding, and so must keep it in step."""
    model = config.model
    ranks = {stages[0], stages[-1]} if model.share_embeddings_and_output_weights else {stages[0]}
    if not (isinstance(model, GPTConfig) and model.mtp.own_tables):
        ranks.update(get_mtp_ranks(stages, model.transformer))
    return sorted(ranks)
