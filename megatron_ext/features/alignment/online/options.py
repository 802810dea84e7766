"""The flags of GRPO and PPO. Megatron declares more of GRPO's, and those of sampling."""

from dataclasses import dataclass
from typing import Literal

from megatron_ext.arguments.options import InToy, Options, option


@dataclass
class RolloutOptions(Options):
    """How answers are sampled."""

    rollout_max_new_tokens: int = option(256, at_least=1, toy=4)
    """The most tokens in an answer. The default shrinks to half of --seq-length."""

    rollout_batch_size: int = option(64, at_least=1)
    """The answers that a rank decodes at once."""

    rollout_sampler: str | None = option(None, metavar="FILE.py:NAME", toy=InToy.DROPPED)
    """Makes a sampler of your own, such as an inference engine's client."""

    sample_answers_dir: str | None = option(None, toy=InToy.DROPPED)
    """Where each validation writes its answers. By default, answers/ in --save."""


@dataclass
class RewardOptions(Options):
    """What an answer's reward is: the weighted sum of all of these."""

    reward_model: list[str] | None = option(None, action="extend")
    """Checkpoints of --task reward, or Hugging Face classifiers."""

    reward_label: str | None = option(None, needs="reward_model")
    """For a classifier with several labels, the one whose logit is the reward."""

    reward_function: list[str] | None = option(None, action="extend", metavar="FILE.py:NAME")
    """Functions of prompts, completions, completion_ids and the rows' other columns, as TRL's."""

    reward_weights: list[float] | None = None
    """One for each model, and then for each function. By default all are 1."""


@dataclass
class GRPOOptions(Options):
    """Group relative policy optimization."""

    grpo_loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """A step's loss is the mean of its tokens (dapo), the mean of its answers' means (grpo), or
    its sum over the most tokens that it could have (dr_grpo)."""

    grpo_reward_std: Literal["sample", "population", "none"] = "sample"
    """What a group's centred rewards are divided by: TRL's deviation, Megatron's, or nothing."""


@dataclass
class PPOOptions(Options):
    """Proximal policy optimization."""

    ppo_prompts_per_step: int = option(64, at_least=1)
    """The prompts of a rollout batch. Each gets one answer."""

    ppo_epochs: int = option(4, at_least=1, toy=2)
    """The passes over a rollout batch."""

    ppo_clip: float = option(0.2, above=0)
    """How far from 1 the ratio of a token's probabilities is rewarded."""

    ppo_value_clip: float = option(0.2, above=0)
    """How far from its value at sampling time a token's value is rewarded."""

    ppo_value_weight: float = option(0.1, above=0)
    """The weight of the critic's loss."""

    ppo_gamma: float = option(1.0, above=0, at_most=1)
    """The discount for each token."""

    ppo_lambda: float = option(0.95, at_least=0, at_most=1)
    """GAE's mix: 0 trusts the critic, and 1 the rewards."""

    ppo_kl_coefficient: float = option(0.05, at_least=0)
    """The penalty for each nat of KL from the reference. With a target, its first value."""

    ppo_kl_target: float | None = option(None, above=0)
    """Adapt the penalty, so that an answer's KL comes to this."""

    ppo_kl_horizon: int = option(10000, at_least=1, needs="ppo_kl_target")
    """The penalty changes by at most a fifth in this many answers."""

    ppo_normalize_rewards: bool = False
    """Standardize rewards by the mean and deviation of all so far."""

    ppo_reward_clip: float | None = option(None, above=0)
    """Then hold them within plus and minus this."""

    ppo_whiten_rewards: bool = False
    """Give a rollout batch's per-token rewards a deviation of 1. They keep their mean."""

    ppo_whiten_advantages: bool = True
    """Leave the advantages as they are, instead of standardizing a rollout batch's."""

    ppo_pretrain_data: str | None = option(None, metavar="PREFIX")
    """A tokenized corpus. Each answer in a step brings a window of --seq-length from it."""

    ppo_pretrain_weight: float = option(1.0, above=0, needs="ppo_pretrain_data")
    """The weight of the pretraining loss on those windows."""


@dataclass
class CriticOptions(Options):
    """PPO's critic, which has the policy's architecture."""

    critic_model: str | None = None
    """A reward model's checkpoint to start from. By default, the policy with a head of zeros."""

    critic_lr: float | None = option(None, above=0)
    """Its highest learning rate. By default, that of --lr."""

    critic_min_lr: float = option(0.0, at_least=0)
    """The rate that it decays to."""

    critic_lr_decay_style: Literal["constant", "linear", "cosine"] = "constant"
    """How, over the length of the policy's schedule."""

    critic_lr_warmup_iters: int = option(0, at_least=0, toy=1)
    """The steps in which it rises from 0."""
