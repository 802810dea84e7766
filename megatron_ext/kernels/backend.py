"""Which kernels a model's layers are built from."""

from dataclasses import dataclass
from typing import Any

from megatron.core.models.backends import LocalSpecProvider, get_backend

from megatron_ext.kernels.attention import FusedAttention, TiledAttention
from megatron_ext.kernels.linears import OverlappedColumnLinear, OverlappedRowLinear, on_flux
from megatron_ext.kernels.norms import LayerNorm, LightopRMSNorm, RMSNorm


@dataclass(frozen=True)
class Kernels:
    """The parts of a model that are not Megatron's own."""

    fused_attention: bool = False
    tiled_attention: bool = False
    fused_loss: bool = False
    lightop_norm: bool = False
    linears: str = "megatron"
    flux_transposes_weight: bool = False
    separate_norms: bool = False
    """Whether Transformer Engine must not fuse them into its linears."""

    @property
    def change_the_layers(self) -> bool:
        has_our_norms = self.lightop_norm or self.separate_norms
        return self.fused_attention or has_our_norms or self.linears != "megatron"


class TorchBackend(LocalSpecProvider):
    """Our kernels, behind Megatron's `BackendSpecProvider` protocol.

    Without our attention, this is a Transformer Engine run that keeps whatever is not replaced.
    """

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.base = get_backend("local" if kernels.fused_attention else "transformer_engine")

    def column_parallel_linear(self) -> type:
        return self._linear(self.base.column_parallel_linear(), OverlappedColumnLinear)

    def row_parallel_linear(self) -> type:
        return self._linear(self.base.row_parallel_linear(), OverlappedRowLinear)

    def _linear(self, plain: type, overlapped: type) -> type:
        if self.kernels.linears == "flux":
            return on_flux(overlapped, self.kernels.flux_transposes_weight)
        return overlapped if self.kernels.linears == "overlap" else plain

    def grouped_mlp_modules(self, moe_use_grouped_gemm: bool) -> Any:
        return self.base.grouped_mlp_modules(moe_use_grouped_gemm)

    def layer_norm(
        self, rms_norm: bool = False, for_qk: bool = False, has_residual: bool = False
    ) -> type:
        if not rms_norm:
            return LayerNorm
        return LightopRMSNorm if self.kernels.lightop_norm else RMSNorm

    def core_attention(self) -> type:
        if self.kernels.fused_attention:
            return TiledAttention if self.kernels.tiled_attention else FusedAttention
        return self.base.core_attention()
