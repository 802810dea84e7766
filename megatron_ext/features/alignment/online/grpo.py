"""`--task grpo` (arXiv 2402.03300): an answer is judged against the others to the same prompt."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from megatron_ext.arguments.lengths import global_batch
from megatron_ext.arguments.options import Range
from megatron_ext.compat import devices
from megatron_ext.features.alignment.online.options import (
    GRPOOptions,
    RewardOptions,
    RolloutOptions,
)
from megatron_ext.features.alignment.online.rollouts import Rollout, joined
from megatron_ext.features.alignment.online.task import OnlineTask, Report, clipped_losses
from megatron_ext.features.alignment.options import TextOptions
from megatron_ext.features.alignment.packing import Packed

if TYPE_CHECKING:
    from megatron_ext.preflight.toy import Toy

# Megatron's own flags.
_RANGES = {
    "grpo_prompts_per_step": Range(at_least=1),
    "grpo_group_size": Range(at_least=2),
    "grpo_iterations": Range(at_least=1),
    "grpo_clamp_eps_lower": Range(at_least=0),
    "grpo_clamp_eps_upper": Range(at_least=0),
    "grpo_kl_beta": Range(at_least=0),
    "grpo_entropy_term_weight": Range(at_least=0),
}
_EPSILON = 1e-4


class GRPO(OnlineTask):
    name = "GRPO"
    task_name = "grpo"
    own_options = (GRPOOptions, RolloutOptions, RewardOptions, TextOptions)
    serves = f"{OnlineTask.serves} {' '.join(_RANGES)}"

    @property
    def prompts_per_batch(self) -> int:
        return self.args.grpo_prompts_per_step

    @property
    def group_size(self) -> int:
        return self.args.grpo_group_size

    @property
    def epochs(self) -> int:
        return self.args.grpo_iterations

    @property
    def needs_reference(self) -> bool:
        return self.args.grpo_kl_beta > 0

    @property
    def needs_old_log_probs(self) -> bool:
        return self.rollouts_per_batch * self.epochs > global_batch(self.args)

    def find_model(self) -> None:
        for dest, allowed in _RANGES.items():
            self.command.check_range(dest, allowed)
        super().find_model()

    def set_targets(self, batch: list[Rollout]) -> None:
        kind = self.args.grpo_reward_std
        for group in itertools.batched(batch, self.group_size):
            rewards = np.array([each.reward for each in group])
            advantages = rewards - rewards.mean()
            if kind != "none":
                advantages /= rewards.std(ddof=int(kind == "sample")) + _EPSILON
            for rollout, advantage in zip(group, advantages, strict=True):
                rollout.per_token["advantages"] = np.full(len(rollout.answer), advantage)

    def loss(
        self, model: Any, numbers: list[int], rollouts: list[Rollout]
    ) -> tuple[Tensor, Report]:
        args = self.args
        packed = Packed.answers_of([each.example for each in rollouts])
        log_probs, entropies = self.log_probs(model, packed)
        bounds = args.grpo_clamp_eps_lower, args.grpo_clamp_eps_upper
        losses, report = clipped_losses(rollouts, log_probs, entropies, *bounds)
        if self.needs_reference:
            gap = joined(rollouts, "reference", losses.device) - log_probs
            losses = losses + args.grpo_kl_beta * (gap.exp() - gap - 1)
        losses = losses - args.grpo_entropy_term_weight * entropies
        weights = np.repeat(1 / self._divisors(packed.counts), packed.counts)
        return (losses * devices.send(torch.tensor(weights).float(), losses.device)).sum(), report

    def _divisors(self, lengths: list[int]) -> np.ndarray:
        """Of the tokens' losses, for each answer."""
        answers = len(self.loop.step)
        if self.args.grpo_loss_type == "grpo":
            return np.array(lengths) * answers
        if self.args.grpo_loss_type == "dr_grpo":
            return np.full(len(lengths), answers * self.args.rollout_max_new_tokens)
        return np.full(len(lengths), self.tokens_in_step)

    def shrink(self, toy: Toy) -> None:
        super().shrink(toy)
        prompts = toy.changes["global_batch_size"] // 2
        toy.changes |= {"grpo_group_size": 2, "grpo_prompts_per_step": prompts}
        toy.changes["grpo_iterations"] = min(2, self.epochs)
