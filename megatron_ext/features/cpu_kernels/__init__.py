"""Fits torch's CPU kernels to the processor, for every job: training, inference and rehearsal."""

import platform
from contextlib import ExitStack

import torch

from megatron_ext.feature import Feature
from megatron_ext.features.cpu_kernels import products
from megatron_ext.launch import host


class CPUKernels(Feature):
    name = "CPU kernels"

    def is_on(self) -> bool:
        return self.args.device == "cpu"

    def set_up_process(self, stack: ExitStack) -> None:
        args = self.args
        dtype = args.params_dtype
        widens = dtype != torch.float32 and not host.multiplies_natively(dtype)
        if widens:
            self.command.notices.append(
                f"this processor has no {'bf16' if args.bf16 else 'fp16'} instructions, so matrix "
                "products and attention are computed in fp32. What is stored keeps its type."
            )
            stack.enter_context(products.in_fp32(dtype))
        if args.compile and platform.machine() == "x86_64":
            from torch._inductor import config

            # Trial builds take a quarter of a cold start, and any compiler for torch passes them.
            stack.enter_context(config.patch({"cpp.vec_isa_ok": True}))
        is_ours = args.transformer_impl == "torch"
        if is_ours and (widens or dtype == torch.float32) and products.onednn_beats_blas():
            stack.enter_context(products.on_onednn())
