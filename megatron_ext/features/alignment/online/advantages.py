"""PPO's targets: from an answer's one reward to each of its tokens' advantage and return."""

import math
from typing import Any

import numpy as np
from megatron.training.callbacks import Callback

from megatron_ext.features.alignment.online.options import PPOOptions
from megatron_ext.features.alignment.online.rollouts import Rollout
from megatron_ext.files.versions import require_known_version

VERSION = 1
_EPSILON = 1e-8
_MOST_KL_ERROR = 0.2


class Targets(Callback):
    """It is a callback for its state: the KL coefficient, and the moments of all rewards so far."""

    def __init__(self, options: PPOOptions) -> None:
        self.options = options
        self.kl_coefficient = options.ppo_kl_coefficient
        self.applied_coefficient = self.kl_coefficient
        """The one that the current batch's rewards have, before it was adapted to that batch."""
        self.count = 0
        self.mean = 0.0
        self.squares = 0.0
        """The sum of the rewards' squared distances from their mean."""

    def state_dict(self) -> dict[str, Any]:
        moments = [self.count, self.mean, self.squares]
        state = {"version": VERSION, "moments": moments, "applied": self.applied_coefficient}
        return state | {"kl_coefficient": self.kl_coefficient}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require_known_version(state["version"], VERSION, "PPO's state")
        self.count, self.mean, self.squares = state["moments"]
        self.applied_coefficient = state["applied"]
        if self.options.ppo_kl_target and state["kl_coefficient"]:  # A fixed one is the flag's.
            self.kl_coefficient = state["kl_coefficient"]

    def set_for(self, batch: list[Rollout]) -> None:
        options = self.options
        self.applied_coefficient = self.kl_coefficient
        scores = self._scores(np.array([each.reward for each in batch]))
        log_ratios = [_log_ratios(each) for each in batch]
        rewards = [-self.kl_coefficient * each for each in log_ratios]
        for own, score in zip(rewards, scores, strict=True):
            own[-1] += score
        if options.ppo_whiten_rewards:
            mean = np.concatenate(rewards).mean()
            rewards = [each + mean for each in _whitened(rewards)]

        advantages = []
        for rollout, own in zip(batch, rewards, strict=True):
            values = rollout.per_token["values"].astype(float)
            advantages.append(_gae(own, values, options.ppo_gamma, options.ppo_lambda))
            rollout.per_token["returns"] = advantages[-1] + values
        if options.ppo_whiten_advantages:
            advantages = _whitened(advantages)
        for rollout, own in zip(batch, advantages, strict=True):
            rollout.per_token["advantages"] = own
        self._adapt_to(float(np.mean([each.sum() for each in log_ratios])), len(batch))

    def _scores(self, rewards: np.ndarray) -> np.ndarray:
        # Chan's formula for joining two sets' moments.
        shift = float(rewards.mean()) - self.mean
        total = self.count + len(rewards)
        self.squares += float(rewards.var()) * len(rewards)
        self.squares += shift**2 * self.count * len(rewards) / total
        self.mean += shift * len(rewards) / total
        self.count = total
        if self.options.ppo_normalize_rewards:
            deviation = math.sqrt(self.squares / max(1, total - 1))
            rewards = (rewards - self.mean) / (deviation + _EPSILON)
        limit = self.options.ppo_reward_clip or math.inf
        return rewards.clip(-limit, limit)

    def _adapt_to(self, kl: float, answers: int) -> None:
        """The controller of arXiv 1909.08593."""
        if target := self.options.ppo_kl_target:
            error = min(max(kl / target - 1, -_MOST_KL_ERROR), _MOST_KL_ERROR)
            self.kl_coefficient *= 1 + error * answers / self.options.ppo_kl_horizon


def _log_ratios(rollout: Rollout) -> np.ndarray:
    old = rollout.per_token["old"].astype(float)
    return old - rollout.per_token.get("reference", old)


def _gae(rewards: np.ndarray, values: np.ndarray, gamma: float, lambda_: float) -> np.ndarray:
    """Generalized advantage estimation (arXiv 1506.02438). Past the answer, the value is 0."""
    advantages = rewards + gamma * np.append(values[1:], 0) - values
    for place in reversed(range(len(advantages) - 1)):
        advantages[place] += gamma * lambda_ * advantages[place + 1]
    return advantages


def _whitened(parts: list[np.ndarray]) -> list[np.ndarray]:
    values = np.concatenate(parts)
    variance = values.var(ddof=1) if len(values) > 1 else 0
    return [(part - values.mean()) / math.sqrt(variance + _EPSILON) for part in parts]
