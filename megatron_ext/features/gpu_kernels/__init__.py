"""Faster kernels for --transformer-impl torch on a GPU, each of which proves itself at start-up.

They take the place of plain ones in a model that has been built and loaded, so parameters,
checkpoints and initial weights are the same with them and without.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.training.callbacks import Callback

from megatron_ext.arguments.options import Options, option
from megatron_ext.feature import Feature
from megatron_ext.launch.machine import Machine
from megatron_ext.rules.hardware import turn_off
from megatron_ext.toolkit.callers_model import CallersModel
from megatron_ext.training.run import Run

_NOT_WITH_FP8 = """
    gpu_kernels fp8_margin fp8_amax_history_len fp8_amax_compute_algo fp8_dot_product_attention
    fp8_multi_head_attention use_megatron_fsdp use_torch_fsdp2 parallel_linear_impl
    hybrid_layer_pattern
"""


def has_fp8() -> bool:
    return torch.cuda.get_device_capability() >= (8, 9)


@dataclass
class GPUKernelOptions(Options):
    gpu_kernels: bool = option(True)
    """Run --transformer-impl torch on a GPU with the plain kernels that a CPU has."""


class GPUKernels(Feature):
    name = "GPU kernels"
    options = GPUKernelOptions
    switch = "gpu_kernels"
    fuses_wgrad = False
    fp8_format: str | None = None

    def is_on(self) -> bool:
        """Also where it does nothing, to say so."""
        return self.args.transformer_impl == "torch"

    @property
    def _applies(self) -> bool:
        return self.args.gpu_kernels and self.args.device == "cuda"

    @property
    def _has_fsdp(self) -> bool:
        """It frees and gathers weights around the modules' own forward passes."""
        return self.args.use_megatron_fsdp or self.args.use_torch_fsdp2

    def fit(self, machine: Machine) -> None:
        args = self.args
        lacks_apex = not machine.has("fused_weight_gradient_mlp_cuda")
        if self._applies and args.gradient_accumulation_fusion and lacks_apex:
            # Megatron would refuse to build the model. It is turned on again after its proof.
            args.gradient_accumulation_fusion = False
            self.fuses_wgrad = not self._has_fsdp
        is_asked = args.moe_grouped_gemm and self.command.given("moe_grouped_gemm")
        if args.num_experts and is_asked and (lack := self._lack_for_grouping()):
            self.command.notices.append(
                f"with --transformer-impl torch, --moe-grouped-gemm needs {lack}. Here the experts "
                "run one after another."
            )

        if args.fp8:
            self._take_over_fp8(machine)

    def _take_over_fp8(self, machine: Machine) -> None:
        command, args = self.command, self.args
        if any(isinstance(each, CallersModel) for each in command.features):
            turn_off(command, "fp8", "Transformer Engine in a model of your own")
            return
        if not machine.assumed and not has_fp8():
            turn_off(command, "fp8", "a GPU of compute capability 8.9 or later, such as an H100")
            return
        # Megatron must not see it, since it would turn to Transformer Engine.
        self.fp8_format = args.fp8
        args.fp8 = None
        for dest in filter(command.changed, ("fp8_recipe", "fp8_wgrad", "first_last_layers_bf16")):
            # Or a note would say that it has no effect without --fp8-format.
            command.override(dest, getattr(args, dest), is_implied=True)
        if not command.given("fp8_recipe"):
            args.fp8_recipe = "tensorwise"
            command.notices.append(
                "with --transformer-impl torch, FP8 uses --fp8-recipe tensorwise, not delayed."
            )
        if args.num_experts or args.mtp_num_layers:
            command.notices.append(
                "with --transformer-impl torch, routed experts and MTP depths stay out of FP8."
            )

    def problems(self) -> Iterator[str]:
        command, args = self.command, self.args
        if not self.fp8_format:
            return
        subject = "FP8 with --transformer-impl torch"
        if args.fp8_recipe != "tensorwise":
            yield (
                f"{command.spell('fp8_recipe')} needs --transformer-impl transformer_engine. "
                "Without it, use --fp8-recipe tensorwise."
            )
        if not (args.bf16 or args.fp16):
            yield f"{subject} needs --bf16 or --fp16."
        yield from command.refusing(_NOT_WITH_FP8, subject)

    def _lack_for_grouping(self) -> str | None:
        args = self.args
        needs = {
            "a GPU": args.device == "cuda",
            "the kernels that --no-gpu-kernels turns off": args.gpu_kernels,
            "--bf16": args.bf16,
            "--disable-bias-linear": not args.add_bias_linear,
            "a run without FSDP": not self._has_fsdp,
            "a run without --moe-apply-probs-on-input": not args.moe_apply_probs_on_input,
        }
        return next((need for need, is_met in needs.items() if not is_met), None)

    def callbacks(self, run: Run) -> dict[str, Callback]:
        if not self._applies:
            return {}
        from megatron_ext.features.gpu_kernels import (
            experts,
            flex,
            fp8,
            host_group,
            layers,
            permutation,
            varlen,
            wgrad,
        )
        from megatron_ext.features.gpu_kernels.upgrades import Installer

        args = self.args
        gradient_type = torch.float8_e5m2 if self.fp8_format == "hybrid" else torch.float8_e4m3fn
        recipe = fp8.Recipe(gradient_type, args.fp8_wgrad)
        compiles_layers = args.compile and not (self._has_fsdp or args.skip_train)
        wanted: dict[Callable[..., Any], object] = {
            varlen.VarlenAttention: True,
            flex.CappedAttention: args.compile,
            wgrad.WgradFusion: self.fuses_wgrad,
            experts.GroupedGEMM: args.moe_grouped_gemm and not self._lack_for_grouping(),
            permutation.Permutation: True,
            partial(fp8.FP8Linears, recipe): self.fp8_format,
            partial(layers.CompiledLayers, args.micro_batch_size): compiles_layers,
        }
        kinds = [kind for kind, is_wanted in wanted.items() if is_wanted]
        callbacks: dict[str, Callback] = {"GPUKernels": Installer(kinds, run.stack)}
        has_documents = args.reset_attention_mask or run.config.data.has_cu_seqlens()
        if has_documents and args.tensor_model_parallel_size > 1 and args.use_gloo_process_groups:
            callbacks["HostGroup"] = host_group.HostGroup(run)
        return callbacks
