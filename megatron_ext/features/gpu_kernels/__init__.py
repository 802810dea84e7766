"""Faster kernels for --transformer-impl torch on a GPU, each of which proves itself at start-up.

They take the place of plain ones in a model that has been built and loaded, so parameters,
checkpoints and initial weights are the same with them and without.
"""

from dataclasses import dataclass

from megatron.training.callbacks import Callback

from megatron_ext.arguments.options import Options, option
from megatron_ext.feature import Feature
from megatron_ext.launch.machine import Machine
from megatron_ext.training.run import Run


@dataclass
class GPUKernelOptions(Options):
    gpu_kernels: bool = option(True)
    """Run --transformer-impl torch on a GPU with the plain kernels that a CPU has."""


class GPUKernels(Feature):
    name = "GPU kernels"
    options = GPUKernelOptions
    switch = "gpu_kernels"
    fuses_wgrad = False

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
        from megatron_ext.features.gpu_kernels import experts, flex, permutation, varlen, wgrad
        from megatron_ext.features.gpu_kernels.upgrades import Installer

        wanted = {
            varlen.VarlenAttention: True,
            flex.CappedAttention: self.args.compile,
            wgrad.WgradFusion: self.fuses_wgrad,
            experts.GroupedGEMM: self.args.moe_grouped_gemm and not self._lack_for_grouping(),
            permutation.Permutation: True,
        }
        kinds = [kind for kind, is_wanted in wanted.items() if is_wanted]
        return {"GPUKernels": Installer(kinds, run.stack)}
