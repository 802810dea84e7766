"""Multi-head latent attention as DeepSeek has it, without Transformer Engine and with it."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.backends import get_backend
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region
from megatron.core.transformer import MegatronModule, MLATransformerConfig, ModuleSpec
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from megatron_ext.kernels.extra_state import EmptyExtraState


class ReplicatedLinear(MegatronModule, EmptyExtraState):
    """A linear layer that every tensor-parallel rank holds whole."""

    config: MLATransformerConfig

    def __init__(self, config: MLATransformerConfig, outputs: int, tp_group: Any) -> None:
        super().__init__(config)
        self.tp_group = tp_group
        self.weight = nn.Parameter(
            torch.empty(outputs, config.hidden_size, dtype=config.params_dtype)
        )
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
        if config.perform_initialization:
            self.reset_parameters()

    def reset_parameters(self) -> None:
        self.config.init_method(self.weight)

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        return F.linear(hidden, self.weight), None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: Any = None
    ) -> dict[str, Any]:
        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            sharded_offsets=sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=metadata["dp_cp_group"],
        )


class _SummedRotaryGradient(MLASelfAttention):
    """All heads share the rotary key, so its gradient is a sum over the tensor-parallel ranks.

    Upstream takes that sum only under sequence parallelism. Without it, the ranks' copies of the
    down-projection drift apart.
    """

    def _qkv_down_projection(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        query, latent = super()._qkv_down_projection(hidden_states)
        if self.tp_group.size() > 1 and not self.config.sequence_parallel:
            content, rotary = latent.tensor_split([self.config.kv_lora_rank], dim=-1)
            rotary = copy_to_tensor_model_parallel_region(rotary, group=self.tp_group)
            latent = torch.cat([content, rotary], dim=-1)
        return query, latent


class LatentAttention(_SummedRotaryGradient):
    """Holds the down-projections whole, as Transformer Engine's layers do.

    Upstream's alternative splits them by column, and then gives each rank only its own heads' part
    of the rotary key's gradient.
    """

    def __init__(self, config: MLATransformerConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        latent_size = config.kv_lora_rank + config.qk_pos_emb_head_dim
        self.linear_kv_down_proj = ReplicatedLinear(config, latent_size, self.tp_group)
        if config.q_lora_rank is not None:
            self.linear_q_down_proj = ReplicatedLinear(config, config.q_lora_rank, self.tp_group)
            for parameter in self.q_layernorm.parameters():
                # Megatron sums whatever is named q_layernorm, but each rank has all of this one.
                parameter.average_gradients_across_tp_domain = not config.sequence_parallel

    def _resolve_qk_norm_config(self, submodules: Any) -> dict[str, Any]:
        # Without a query latent, upstream adds a norm that DeepSeek-V2-Lite does not have.
        return vars(submodules)


class TELatentAttention(_SummedRotaryGradient):
    """Upstream's, on Transformer Engine's fused layers."""

    def __init__(self, *args: Any, drops_query_norm: bool, **kwargs: Any) -> None:
        self.drops_query_norm = drops_query_norm
        super().__init__(*args, **kwargs)

    def _resolve_qk_norm_config(self, submodules: Any) -> dict[str, Any]:
        kinds = super()._resolve_qk_norm_config(submodules)
        if self.drops_query_norm:
            backend = get_backend(self.config.transformer_impl)
            kinds["linear_q_proj"] = backend.column_parallel_linear()
        return kinds


def correct_latent_attention(layers: Iterable[ModuleSpec], drops_query_norm: bool) -> None:
    """Put `TELatentAttention` in the place of upstream's."""
    for layer in layers:
        attention = layer.submodules.self_attention
        if getattr(attention, "module", None) is MLASelfAttention:
            attention.module = TELatentAttention
            attention.params = attention.params | {"drops_query_norm": drops_query_norm}
