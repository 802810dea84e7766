"""Which model Megatron builds: its own, or ours with the run's kernels and features."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

from megatron.core.transformer.multi_token_prediction import get_mtp_ranks
from megatron.training.config import PretrainConfigContainer
from megatron.training.models import GPTModelConfig

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.run_options import mtp_has_own_tables
from megatron_ext.feature import ModelHook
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


def choose_model(command: Command, config: PretrainConfigContainer, machine: Machine) -> None:
    """Upstream's config stays untouched unless the run needs something of ours."""
    args = command.args
    kernels = choose_kernels(args, machine)
    mtp = MTPSettings()
    if args.mtp_num_layers:
        own_tables = mtp_has_own_tables(args)
        mtp = MTPSettings(own_tables, args.recompute_mtp_norm, args.recompute_mtp_layer)
    drops_query_norm = gets_query_norm(args) and not kernels.change_the_layers and not args.spec
    ours = config.model
    if isinstance(ours, GPTModelConfig):  # Another kind of model is a feature's to change.
        ours = GPTConfig.extending(
            ours, kernels=kernels, mtp=mtp, drops_query_norm=drops_query_norm
        )
    model = ours
    for feature in command.active:
        model = feature.model_config(model)
    has_hooks = any(feature.model_hooks() for feature in command.active)
    is_extended = has_hooks or model is not ours or (kernels, mtp) != (Kernels(), MTPSettings())
    if is_extended or drops_query_norm or _upstreams_model_fails(args):
        config.model = model
    add_model_hooks(command, config)


def add_model_hooks(command: Command, config: PretrainConfigContainer) -> None:
    if hooks := [hook for feature in command.active for hook in feature.model_hooks()]:
        config.model.pre_wrap_hooks = [*config.model.pre_wrap_hooks, _on_each_chunk(hooks)]


def _on_each_chunk(hooks: list[ModelHook]) -> Callable[[list[Any]], list[Any]]:
    def change(chunks: list[Any]) -> list[Any]:
        for chunk in chunks:
            for hook in hooks:
                hook(chunk)
        return chunks

    return change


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


def embedding_ranks(config: PretrainConfigContainer, stages: list[int]) -> list[int]:
    """The pipeline stages that hold a copy of the embedding, and so must keep it in step."""
    model = config.model
    ranks = {stages[0], stages[-1]} if model.share_embeddings_and_output_weights else {stages[0]}
    if not (isinstance(model, GPTConfig) and model.mtp.own_tables):
        ranks.update(get_mtp_ranks(stages, model.transformer))
    return sorted(ranks)
