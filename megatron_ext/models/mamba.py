"""Mamba 2 (arXiv 2405.21060), also without mamba-ssm. Its checkpoints are those of upstream's."""

import importlib.util
import math
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.models.backends import BackendSpecProvider
from megatron.core.ssm.mamba_layer import MambaLayer
from megatron.core.ssm.mamba_mixer import MambaMixer
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from megatron_ext.compat import devices
from megatron_ext.kernels.state_space import state_space_scan
from megatron_ext.models.recurrent import Recurrent, State, causal_convolution

# Upstream's layer has no settings for these.
TAPS = 4
NORM_EPSILON = 1e-5
_CHUNK = 128
_STEP_SIZES = (1e-3, 1e-1)
_DECAY_RATES = (1, 16)


class MambaWithinDocuments(MambaLayer):
    """Upstream's layer does not hand its mixer the mask, which here holds the documents."""

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        *_: Any,
        packed_seq_params: Any = None,
        **__: Any,
    ) -> Tensor:
        output = self.mixer(self.norm(hidden_states), attention_mask, packed_seq_params)
        add = self.mamba_bda(self.training, self.config.bias_dropout_fusion)
        residual = hidden_states.float() if self.config.fp32_residual_connection else hidden_states
        return add(output, residual, self.hidden_dropout)


class Mamba(Recurrent, MegatronModule):
    sharded_state_dict = MambaMixer.sharded_state_dict

    def __init__(
        self, config: TransformerConfig, backend: BackendSpecProvider, pg_collection: Any, **_: Any
    ) -> None:
        super().__init__(config)
        self.tp_group = group = pg_collection.tp
        heads = config.mamba_num_heads or 2 * config.hidden_size // config.mamba_head_dim
        # Upstream's names, for its `sharded_state_dict`.
        self.d_state = config.mamba_state_dim
        self.nheads_local_tp = heads // group.size()
        self.ngroups_local_tp = config.mamba_num_groups // group.size()
        self.d_inner_local_tp = inner = self.nheads_local_tp * config.mamba_head_dim
        convolved = inner + 2 * self.ngroups_local_tp * self.d_state
        self.widths = [inner, convolved, self.nheads_local_tp]

        common = {"config": config, "bias": False, "tp_group": group}
        self.in_proj = backend.column_parallel_linear()(
            config.hidden_size,
            sum(self.widths) * group.size(),
            init_method=config.init_method,
            **common,
        )
        self.in_proj.weight.use_muon = False  # It is five matrices.
        self.conv1d_weight = self._own_share(convolved, 1, TAPS)
        self.conv1d_bias = self._own_share(convolved)
        self.dt_bias = self._own_share(self.nheads_local_tp)
        self.A_log = self._own_share(self.nheads_local_tp)
        self.D = self._own_share(self.nheads_local_tp)
        self.norm = _GatedNorm(self._own_share(inner), self.ngroups_local_tp, group)
        self.reset_parameters()
        self.out_proj = backend.row_parallel_linear()(
            inner * group.size(),
            config.hidden_size,
            init_method=config.output_layer_init_method,
            input_is_parallel=True,
            skip_bias_add=True,
            **common,
        )

    def _own_share(self, *shape: int) -> nn.Parameter:
        parameter = nn.Parameter(self.in_proj.weight.new_ones(shape))
        tensor_parallel.set_tensor_model_parallel_attributes(parameter, True, 0, 1)
        return parameter

    @torch.no_grad()
    def reset_parameters(self) -> None:
        with tensor_parallel.get_cuda_rng_tracker().fork():
            for each in (self.conv1d_weight, self.conv1d_bias):
                each.uniform_(-(TAPS**-0.5), TAPS**-0.5)
            steps = self.dt_bias.float().uniform_(*map(math.log, _STEP_SIZES)).exp()
            self.dt_bias.copy_(steps.expm1().log())  # Its softplus is the step.
            self.A_log.uniform_(*_DECAY_RATES).log_()
        self.D.fill_(1)

    def forward(self, hidden: Tensor, mask: Tensor | None, packing: Any) -> tuple[Tensor, None]:
        return self.out_proj(self.mixed(hidden, mask, packing))

    def scan(self, projected: Tensor, state: State | None) -> tuple[Tensor, State]:
        tail, memory = state or (None, None)
        gate, mixed, steps = projected.split(self.widths, dim=2)
        mixed, tail = causal_convolution(mixed, self.conv1d_weight, self.conv1d_bias, tail)
        inputs, writes_and_reads = mixed.tensor_split([self.d_inner_local_tp], dim=2)
        inputs = inputs.unflatten(2, (self.nheads_local_tp, -1))
        writes, reads = writes_and_reads.unflatten(2, (-1, self.d_state)).chunk(2, dim=2)
        steps = F.softplus(steps.float() + self.dt_bias)
        scan = _fused_scan if _has_fused_scan(inputs) else state_space_scan
        output, memory = scan(inputs, steps, -self.A_log.float().exp(), writes, reads, memory)
        output = output + inputs * self.D[:, None]
        return self.norm(output.flatten(2), gate), [tail, memory]


def _has_fused_scan(inputs: Tensor) -> bool:
    is_long = inputs.shape[1] > 1
    return (
        is_long and devices.is_cuda(inputs.device) and bool(importlib.util.find_spec("mamba_ssm"))
    )


def _fused_scan(*arguments: Tensor | None) -> tuple[Tensor, Tensor]:
    kernels = importlib.import_module("mamba_ssm.ops.triton.ssd_combined")
    *sequences, memory = arguments
    return kernels.mamba_chunk_scan_combined(
        *sequences, _CHUNK, initial_states=memory, return_final_states=True
    )


class _GatedNorm(nn.Module):
    """RMSNorm of each group's channels, after the gate."""

    def __init__(self, weight: Any, groups: int, tp_group: Any) -> None:
        super().__init__()
        self.weight = weight
        self.weight.is_rmsnorm_weight = True
        self.groups = groups
        self.tp_group = tp_group

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, hidden: Tensor, gate: Tensor) -> Tensor:
        grouped = (hidden.float() * F.silu(gate.float())).unflatten(-1, (self.groups, -1))
        normed = F.rms_norm(grouped, grouped.shape[-1:], eps=NORM_EPSILON).flatten(-2)
        return (normed * self.weight).to(gate.dtype)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: Any = None
    ) -> dict[str, Any]:
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(
            state, prefix, {"weight": 0}, sharded_offsets, **groups
        )
