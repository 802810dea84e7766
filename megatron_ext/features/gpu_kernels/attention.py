"""What the faster attention kernels share: their proof, and their place in the model."""

import dataclasses
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from megatron_ext.features.gpu_kernels.upgrades import Upgrade
from megatron_ext.kernels.attention import FusedAttention
from megatron_ext.kernels.context_parallel import balanced_positions
from megatron_ext.kernels.documents import Attend, attend_within_documents

_LENGTH = 384
_BOUNDS = ([0, 1, 150, 157, _LENGTH], [0, _LENGTH])
_WINDOW = 70


class AttentionUpgrade(Upgrade):
    attend: Attend

    def suits(self, module: Any) -> bool:
        return isinstance(module, FusedAttention) and module.config.params_dtype != torch.float32

    def prove(self) -> None:
        """With the model's own heads and scoring, on documents, and with a window if it has one."""
        module = self.modules[0]
        config = module.config
        channels = value_channels = config.kv_channels
        if config.multi_latent_attention:
            channels = config.qk_head_dim + config.qk_pos_emb_head_dim
            value_channels = config.v_head_dim
        heads = 2 * config.num_attention_heads // config.num_query_groups
        has_window = any(each.window is not None for each in self.modules)
        window = _WINDOW if has_window else None
        scoring = dataclasses.replace(module.scoring(), dropout=0.0, window=window)
        positions = [range(_LENGTH)]
        if module.cp_group.size() > 1:
            positions = balanced_positions([0, _LENGTH], rank=1, size=3)

        def on(attend: Attend) -> Any:
            def run(query: Tensor, key: Tensor, value: Tensor, sinks: Any = None) -> Tensor:
                with_sinks = dataclasses.replace(scoring, sinks=sinks)
                return attend(query, key, value, with_sinks, positions, _BOUNDS)

            return run

        inputs = [
            self.draw(len(_BOUNDS), heads, sum(map(len, positions)), channels),
            self.draw(len(_BOUNDS), 2, _LENGTH, channels),
            self.draw(len(_BOUNDS), 2, _LENGTH, value_channels),
        ]
        if scoring.sinks is not None:
            inputs.append(self.draw(heads))
        self.compare(on(self.attend), on(attend_within_documents), *inputs)

    def install(self, stack: ExitStack) -> None:
        for module in self.modules:
            module.attend = self.attend
