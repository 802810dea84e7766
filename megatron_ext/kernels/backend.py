"""Which kernels a model's layers are built from."""

from dataclasses import dataclass

from megatron.core.models.backends import LocalSpecProvider

from megatron_ext.kernels.attention import FusedAttention, TiledAttention
from megatron_ext.kernels.norms import LayerNorm, LightopRMSNorm, RMSNorm


@dataclass(frozen=True)
class Kernels:
    """The parts of a model that are not Megatron's own."""

    fused_attention: bool = False
    tiled_attention: bool = False
    fused_loss: bool = False
    lightop_norm: bool = False

    @property
    def change_the_layers(self) -> bool:
        return self.fused_attention or self.lightop_norm


class TorchBackend(LocalSpecProvider):
    """Our kernels, behind Megatron's `BackendSpecProvider` protocol."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels

    def layer_norm(
        self, rms_norm: bool = False, for_qk: bool = False, has_residual: bool = False
    ) -> type:
        if not rms_norm:
            return LayerNorm
        return LightopRMSNorm if self.kernels.lightop_norm else RMSNorm

    def core_attention(self) -> type:
        if self.kernels.fused_attention:
            return TiledAttention if self.kernels.tiled_attention else FusedAttention
        from megatron.core.extensions.transformer_engine import TEDotProductAttention

        return TEDotProductAttention
