"""Megatron's gated delta net (arXiv 2412.06464), also without flash-linear-attention (FLA).

Upstream's needs FLA for its convolution, and knows documents only as packed sequences on FLA.
"""

from typing import Any

import torch
from megatron.core.models.backends import BackendSpecProvider
from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules
from megatron.core.ssm.gated_delta_net.common import torch_l2norm
from megatron.core.ssm.gated_delta_net.gdn import torch_chunk_gated_delta_rule
from megatron.core.transformer import ModuleSpec, TransformerConfig
from torch import Tensor

from megatron_ext.compat import devices
from megatron_ext.compat.on_demand import delta_net_without_fla
from megatron_ext.models.recurrent import Recurrent, State, causal_convolution

# Transformer Engine fuses the layer's norm into `in_proj`, and checkpoints use its name.
NORM_KEYS = {"input_layernorm.": "self_attention.in_proj.layer_norm_"}


def delta_net_spec(config: TransformerConfig, backend: BackendSpecProvider) -> ModuleSpec:
    submodules = GatedDeltaNetSubmodules(
        in_proj=backend.column_parallel_linear(),
        out_norm=backend.layer_norm(rms_norm=config.normalization == "RMSNorm"),
        out_proj=backend.row_parallel_linear(),
    )
    return ModuleSpec(DeltaNet, submodules=submodules)


class DeltaNet(Recurrent, GatedDeltaNet):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        with delta_net_without_fla().applied():
            super().__init__(*arguments, **options)

    def forward_pre_attn_and_core_attn(
        self, hidden: Tensor, mask: Tensor | None, packed_seq_params: Any = None, **_: Any
    ) -> Tensor:
        return self.mixed(hidden, mask, packed_seq_params)

    def scan(self, projected: Tensor, state: State | None) -> tuple[Tensor, State]:
        tail, memory = state or (None, None)
        batch, length, _ = projected.shape
        qkv, gate, beta, alpha = self._split_projection(projected, batch, length, cp_size=1)
        qkv, tail = causal_convolution(qkv, self.conv1d.weight, self.conv1d.bias, tail)
        queries_and_keys, values = qkv.tensor_split([2 * self.qk_dim_local_tp], dim=2)
        heads = torch_l2norm(queries_and_keys.unflatten(2, (-1, self.key_head_dim)))
        heads = heads.repeat_interleave(self.num_value_heads // self.num_key_heads, dim=2)
        queries, keys = heads.chunk(2, dim=2)
        decay, more = self._compute_gates(
            self.A_log.float(), self.dt_bias, batch, length, beta, alpha
        )
        output, memory = torch_chunk_gated_delta_rule(
            queries,
            keys,
            values.unflatten(2, (-1, self.value_head_dim)),
            decay,
            more["beta"],
            chunk_size=min(self.chunk_size, length),  # It pads to whole chunks.
            initial_state=memory,
            output_final_state=True,
        )
        return self._apply_gated_norm(output, gate).flatten(2), [tail, memory]

    def scan_rows(self, rows: Tensor) -> Tensor:
        return self._on_fla(rows, None) if self.gdn_backend == "fla" else super().scan_rows(rows)

    def scan_documents(self, row: Tensor, bounds: list[int]) -> Tensor:
        if self.gdn_backend != "fla":
            return super().scan_documents(row, bounds)
        return self._on_fla(row, devices.send(torch.tensor(bounds), row.device))

    def _on_fla(self, rows: Tensor, starts: Tensor | None) -> Tensor:
        batch, length, _ = rows.shape
        query, key, value, gate, beta, decay = self.pre_gated_delta_rule(
            rows.transpose(0, 1), batch, length, 1, self.pg_collection.cp, starts
        )
        output, _ = self.gated_delta_rule(
            q=query, k=key, v=value, g=decay, beta=beta, cu_seqlens=starts
        )
        return self._apply_gated_norm(output, gate).reshape(batch, length, -1)
