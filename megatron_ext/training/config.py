"""The config that Megatron's `pretrain()` is handed."""

import dataclasses
from argparse import Namespace

from megatron.training.config import PretrainConfigContainer

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.machine import Machine
from megatron_ext.kernels.backend import Kernels
from megatron_ext.kernels.host import missing_compiler
from megatron_ext.kernels.tiled import beats_torch_kernel
from megatron_ext.models.builder import GPTConfig


def choose_compilation(command: Command) -> None:
    args = command.args
    if args.compile and (lacking := missing_compiler(args.device)):
        command.notices.append(f"found no {lacking}, so the kernels run uncompiled, and slower.")
        args.compile = False


def choose_kernels(args: Namespace, machine: Machine) -> Kernels:
    if args.transformer_impl not in ("torch", "transformer_engine"):
        return Kernels()
    ours = args.transformer_impl == "torch"
    # These read the logits, or put off their gradient, inside the output layer.
    needs_logits = (
        args.logits_save_directory
        or args.logits_load_directory
        or args.defer_embedding_wgrad_compute
    )
    return Kernels(
        fused_attention=ours,
        tiled_attention=ours and args.device == "cpu" and args.compile and beats_torch_kernel(),
        fused_loss=ours and not needs_logits,
        lightop_norm=args.normalization == "LightopRMSNorm" and machine.has("lightop"),
    )


def with_our_model(config: PretrainConfigContainer, kernels: Kernels) -> PretrainConfigContainer:
    """Upstream's config stays untouched unless the run needs something of ours."""
    if kernels != Kernels():
        settings = {f.name: getattr(config.model, f.name) for f in dataclasses.fields(config.model)}
        config.model = GPTConfig(**settings, kernels=kernels)
    return config
