"""`--task reward`: a model learns to give the chosen answer of each pair the higher score."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.compat import devices
from megatron_ext.features.alignment.options import RewardModelOptions, TextOptions
from megatron_ext.features.alignment.packing import Packed
from megatron_ext.features.alignment.pairs import PairTask
from megatron_ext.features.alignment.scorer import ScorerConfig, scored_place
from megatron_ext.models.builder import GPTConfig


class Reward(PairTask):
    name = "reward"
    task_name = "reward"
    own_options = (RewardModelOptions, TextOptions)
    usual_rate = 2e-5
    compares_passes = False
    is_scored = True

    def model_config(self, config: GPTConfig) -> GPTConfig:
        return config if type(config) is ScorerConfig else super().model_config(config)

    def forward(self, model: Any, numbers: list[int]) -> Tensor:
        texts = [example.tokens for example in self.examples(numbers)]
        places = [scored_place(text, self.args.score_head["pad_token"]) for text in texts]
        return Packed(texts, places).scores(model)

    def losses(self, numbers: list[int], output: Tensor) -> dict[str, Tensor]:
        chosen, rejected = output.view(-1, 2).unbind(dim=1)
        margins = torch.tensor([rows.extra(index) for rows, index in map(self.find, numbers)])
        gap = chosen - rejected
        loss = -F.logsigmoid(gap - devices.send(margins, gap.device))
        loss = loss + self.args.center_rewards_weight * (chosen + rejected) ** 2
        return {
            "lm loss": loss,
            "accuracy": (gap > 0).float(),
            "margin": gap,
            "reward": (chosen + rejected) / 2,
        }
