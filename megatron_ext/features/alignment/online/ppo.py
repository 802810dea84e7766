"""`--task ppo` (arXiv 2203.02155): each token of an answer is judged against a critic's value."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback
from torch import Tensor

from megatron_ext.chat.conversations import Example
from megatron_ext.checkpoints import architecture
from megatron_ext.checkpoints.loading import Load
from megatron_ext.data import checks
from megatron_ext.data.corpus import Corpus, without_suffix
from megatron_ext.errors import collecting
from megatron_ext.features.alignment.online import critic
from megatron_ext.features.alignment.online.advantages import Targets
from megatron_ext.features.alignment.online.options import (
    CriticOptions,
    PPOOptions,
    RewardOptions,
    RolloutOptions,
)
from megatron_ext.features.alignment.online.rollouts import Rollout, joined
from megatron_ext.features.alignment.online.task import OnlineTask, Report, clipped_losses
from megatron_ext.features.alignment.options import TextOptions
from megatron_ext.features.alignment.packing import Packed
from megatron_ext.features.alignment.task import ratio, task_of
from megatron_ext.job.inputs import Inputs
from megatron_ext.models.builder import GPTConfig
from megatron_ext.toolkit.adapters import leave_out
from megatron_ext.toolkit.cycling import Epochs
from megatron_ext.training.run import Run

if TYPE_CHECKING:
    from megatron_ext.convert.exporting import Export
    from megatron_ext.preflight.toy import Toy

_UNSUPPORTED = " decoupled_lr use_mup optimizer_cpu_offload use_checkpoint_opt_param_scheduler "


class PPO(OnlineTask):
    name = "PPO"
    task_name = "ppo"
    own_options = (PPOOptions, CriticOptions, RolloutOptions, RewardOptions, TextOptions)
    passes_per_sample = 2
    usual_rate = 3e-6

    targets: Targets
    corpus: Corpus | None = None
    is_new = True
    """Whether the checkpoint has no critic for this run to go on with."""

    @property
    def prompts_per_batch(self) -> int:
        return self.args.ppo_prompts_per_step

    @property
    def epochs(self) -> int:
        return self.args.ppo_epochs

    @property
    def needs_reference(self) -> bool:
        return self.args.ppo_kl_coefficient > 0

    # The flags and files.

    def problems(self) -> Iterator[str]:
        args = self.args
        yield from super().problems()
        yield from self.command.refusing(_UNSUPPORTED, self.flag)
        if args.ppo_kl_target and not args.ppo_kl_coefficient:
            yield "--ppo-kl-target cannot adapt a --ppo-kl-coefficient of 0."
        if args.ppo_kl_target and args.ppo_kl_horizon < args.ppo_prompts_per_step:
            yield "--ppo-kl-horizon must be at least --ppo-prompts-per-step."
        if args.lr is not None and args.critic_min_lr > (args.critic_lr or args.lr):
            yield "--critic-min-lr is above the critic's rate."
        if args.critic_lr_warmup_iters >= (args.lr_decay_iters or args.train_iters or np.inf):
            yield "--critic-lr-warmup-iters must be shorter than the schedule."

    def open_files(self, inputs: Inputs) -> Iterator[str]:
        args = self.args
        problems = list(super().open_files(inputs))
        if (loaded := inputs.checkpoint) and task_of(loaded.args) == self.task_name:
            self.is_new = bool(args.critic_model) and not loaded.is_resumed
        if loaded and loaded.is_resumed and (args.ppo_kl_target or args.critic_model):
            self.command.notices.append(
                "the critic and an adaptive KL coefficient go on from the checkpoint, whatever "
                "--critic-model and --ppo-kl-coefficient say."
            )
        if args.critic_model and self.is_new:
            with collecting(problems):
                problems += self._unfit_critic()
        if args.ppo_pretrain_data:
            with collecting(problems):
                problems += self._open_corpus(inputs)
        yield from problems

    def _unfit_critic(self) -> Iterator[str]:
        from megatron_ext.features.alignment.online.rewards import stored_reward_model

        path = self.args.critic_model
        stored = stored_reward_model(self.args, "--critic-model", path)
        theirs, ours = (architecture.facts(architecture.normalized(x)) for x in (stored, self.args))
        ours.pop("untie_embeddings_and_output_weights", None)  # A critic has no output layer.
        if others := [dest for dest, value in ours.items() if theirs.get(dest) != value]:
            yield f"--critic-model {path} must have the policy's {', '.join(others)}."
        # The critic is a part of the policy's model, and so gets its clamps.
        clamps = [dest for dest in vars(self.args) if dest.startswith("clamp_")]
        others = [each for each in clamps if getattr(stored, each, None) != vars(self.args)[each]]
        if flags := ", ".join(map(self.command.flag, others)):
            yield f"--critic-model {path} must have been trained with the policy's {flags}."

    def _open_corpus(self, inputs: Inputs) -> Iterator[str]:
        args = self.args
        self.corpus = Corpus(without_suffix(args.ppo_pretrain_data))
        if not args.allow_tokenizer_mismatch:
            yield from checks.other_tokenizer(self.corpus, inputs.tokenizer)
        yield from checks.stray_ids(self.corpus, inputs.tokenizer.vocab_size, 1)
        self.windows = Epochs((self.corpus.tokens - 1) // args.seq_length, args.seed)
        if not self.windows.count:
            yield f"--ppo-pretrain-data has fewer tokens than --seq-length {args.seq_length}."

    def shrink(self, toy: Toy) -> None:
        super().shrink(toy)
        toy.leave_out("critic_model")
        toy.changes["ppo_prompts_per_step"] = toy.changes["global_batch_size"]

    # The critic.

    def model_config(self, config: GPTConfig) -> GPTConfig:
        config = super().model_config(config)
        return critic.ActorCriticConfig.extending(config) if type(config) is GPTConfig else config

    def owns(self, name: str) -> bool:
        return name.startswith(critic.PREFIX)

    def before_load(self, load: Load) -> None:
        if self.is_new:
            leave_out(load, self.owns)

    def for_export(self, export: Export) -> None:
        export.leave_out(critic.PREFIX)

    def callbacks(self, run: Run) -> dict[str, Callback]:
        self.targets = Targets(PPOOptions.from_args(self.args))
        own = critic.Critic(run, CriticOptions.from_args(self.args), self.is_new)
        return {"Critic": own, "PPOTargets": self.targets} | super().callbacks(run)

    # The method.

    def measure(self, model: Any, rollouts: list[Rollout]) -> None:
        from megatron_ext.features.alignment.online.collecting import record

        scorer = unwrap_model(model).critic
        record(rollouts, "values", self.args.micro_batch_size, lambda packed: packed.scores(scorer))

    def set_targets(self, batch: list[Rollout]) -> None:
        self.targets.set_for(batch)

    def loss(
        self, model: Any, numbers: list[int], rollouts: list[Rollout]
    ) -> tuple[Tensor, Report]:
        args = self.args
        packed = Packed.answers_of([each.example for each in rollouts])
        log_probs, entropies = self.log_probs(model, packed)
        losses, report = clipped_losses(rollouts, log_probs, entropies, *[args.ppo_clip] * 2)
        value_losses = self._value_losses(rollouts, packed.scores(unwrap_model(model).critic))
        loss = (losses + args.ppo_value_weight * value_losses).sum() / self.tokens_in_step
        report["value loss"] = ratio(value_losses.sum(), len(value_losses))
        report["kl coefficient"] = ratio(loss.new_tensor(self.targets.applied_coefficient), 1)
        if self.corpus:
            pretraining = self._pretraining_losses(model, self.corpus, numbers)
            tokens = len(self.loop.step) * args.seq_length
            loss = loss + args.ppo_pretrain_weight * pretraining.sum() / tokens
            report["pretraining loss"] = ratio(pretraining.sum(), len(pretraining))
        return loss, report

    def _value_losses(self, rollouts: list[Rollout], values: Tensor) -> Tensor:
        old, returns = (joined(rollouts, name, values.device) for name in ("values", "returns"))
        reach = self.args.ppo_value_clip
        clipped = values.clamp(old - reach, old + reach)
        return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)

    def _pretraining_losses(self, model: Any, corpus: Corpus, numbers: list[int]) -> Tensor:
        length = self.args.seq_length
        windows = [corpus.read(self.windows[number] * length, length + 1) for number in numbers]
        packed = Packed.answers_of([Example(each, np.ones(len(each), bool)) for each in windows])
        return -packed.log_probs(model, self.vocabulary)[0]
