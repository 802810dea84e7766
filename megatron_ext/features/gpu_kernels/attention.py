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
        if not isinstance(module, FusedAttention):
            return False
        # A captured graph would point at bounds that later batches push out of the cache.
        is_captured = module.config.cuda_graph_impl != "none"
        return module.config.params_dtype != torch.float32 and not is_captured

    def prove(self) -> None:
        """With the model's own heads and scoring, on documents, for each kind of layer."""
        for window in dict.fromkeys(
            None if each.window is None else _WINDOW for each in self.modules
        ):
            self._prove(self.modules[0], window)

    def _prove(self, module: Any, window: int | None) -> None:
        config = module.config
        channels = value_channels = config.kv_channels
        if config.multi_latent_attention:
            channels = config.qk_head_dim + config.qk_pos_emb_head_dim
            value_channels = config.v_head_dim
        heads = 2 * config.num_attention_heads // config.num_query_groups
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
        if config.attention_dropout:
            # It has no plain result to equal, but some GPUs lack its kernel for wide heads.
            scoring = dataclasses.replace(scoring, dropout=config.attention_dropout)
            with torch.random.fork_rng([self.device] if self.device.index is not None else []):
                on(self.attend)(*(each.requires_grad_() for each in inputs)).sum().backward()

    def install(self, stack: ExitStack) -> None:
        for module in self.modules:
            module.attend = self.attend
