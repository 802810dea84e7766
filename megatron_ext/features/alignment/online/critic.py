"""PPO's critic: a second trunk inside the policy's model, with a head that gives one value.

As part of that model, it is stepped, sharded and saved by Megatron's one optimizer and checkpoint.
Its weights are a group of their own there, whose rate is set here.
"""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from megatron.core.optimizer.optimizer_config import ParamKey
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback, CallbackContext

from megatron_ext.compat.on_demand import with_group_overrides
from megatron_ext.errors import SharedUsageError
from megatron_ext.features.alignment.online.options import CriticOptions
from megatron_ext.features.alignment.scorer import ScorerBuilder, ScorerConfig
from megatron_ext.models.builder import GPTBuilder, GPTConfig
from megatron_ext.models.gpt import GPT
from megatron_ext.training.metrics import MORE_METRICS
from megatron_ext.training.run import Run

PREFIX = "critic."


@dataclass(kw_only=True)
class ActorCriticConfig(GPTConfig):
    builder: ClassVar[str] = f"{__name__}.ActorCriticBuilder"

    def get_builder_cls(self) -> type[GPTBuilder]:
        return ActorCriticBuilder


class ActorCriticBuilder(GPTBuilder):
    def build_model(self, *arguments: Any, **options: Any) -> GPT:
        policy = super().build_model(*arguments, **options)
        builder = ScorerBuilder(ScorerConfig.of(self._model_config))
        policy.critic = builder.build_model(*arguments, **options)
        return policy


class Critic(Callback):
    """Gives it its first weights, and its rate in each step."""

    def __init__(self, run: Run, options: CriticOptions, is_new: bool) -> None:
        self.run = run
        self.options = options
        self.is_new = is_new
        self.rate = options.critic_lr or run.job.command.args.lr
        # Megatron tells stored groups apart by their settings, and the rates can be the policy's.
        settings = {
            "max_lr": self.rate,
            "min_lr": options.critic_min_lr,
            "start_wd": 0,
            "end_wd": 0,
        }
        key = ParamKey(name=f"*{PREFIX}*")
        run.stack.enter_context(with_group_overrides({key: settings | {"is_critic": 1}}).applied())

    @torch.no_grad()
    def on_data_init_start(self, context: CallbackContext) -> None:
        if not self.is_new:
            return
        policy = unwrap_model(context.model[0])
        source = policy
        if path := self.options.critic_model:
            from megatron_ext.inference.frozen_model import load_frozen_model

            source = unwrap_model(load_frozen_model(self.run.job, path, merges=True)[0])
        theirs = dict(source.named_parameters()) | dict(source.named_buffers())
        for name, tensor in [*policy.critic.named_parameters(), *policy.critic.named_buffers()]:
            if name in theirs and theirs[name].shape == tensor.shape:
                tensor.copy_(theirs[name])
            elif path or name != "score.weight":
                raise SharedUsageError(f"--critic-model {path} does not have the policy's {name}.")
        if context.optimizer is not None:
            context.optimizer.reload_model_params()

    def on_train_step_start(self, context: CallbackContext) -> None:
        """After the policy's scheduler has set every group's rate."""
        options, policys = self.options, context.scheduler
        groups = [group for group in context.optimizer.param_groups if group.get("is_critic")]
        assert groups, "the critic has no group of its own"
        schedule = OptimizerParamScheduler(
            SimpleNamespace(param_groups=groups),
            init_lr=0.0,
            max_lr=self.rate,
            min_lr=options.critic_min_lr,
            lr_warmup_steps=options.critic_lr_warmup_iters
            * self.run.config.train.global_batch_size,
            lr_decay_steps=policys.lr_decay_steps,
            lr_decay_style=options.critic_lr_decay_style,
            start_wd=0.0,
            end_wd=0.0,
            wd_incr_steps=policys.wd_incr_steps,
            wd_incr_style="constant",
        )
        schedule.step(policys.num_steps)
        more = context.user_state.setdefault(MORE_METRICS, {})
        more["critic_learning_rate"] = float(groups[0]["lr"])
