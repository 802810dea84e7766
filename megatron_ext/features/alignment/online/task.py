"""What GRPO and PPO share, as tasks. A subclass gives the targets and the loss."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from megatron.core.datasets.utils import Split
from megatron.training.callbacks import Callback
from torch import Tensor

from megatron_ext.arguments.exclusive import SPLIT_FORWARD
from megatron_ext.arguments.lengths import data_parallel_size, global_batch, sample_length
from megatron_ext.arguments.options import Range
from megatron_ext.errors import Omission, Problem, collecting
from megatron_ext.features.alignment.online.reference import Reference
from megatron_ext.features.alignment.online.rollouts import Rollout, joined
from megatron_ext.features.alignment.packing import Packed
from megatron_ext.features.alignment.task import Alignment, ratio
from megatron_ext.job.inputs import Inputs
from megatron_ext.toolkit.cycling import Cycled
from megatron_ext.training.run import Run

if TYPE_CHECKING:
    from megatron_ext.features.alignment.online.loop import RolloutLoop
    from megatron_ext.features.alignment.online.rewards import Source
    from megatron_ext.features.alignment.rows import AnswerReader
    from megatron_ext.features.alignment.splits import Rows
    from megatron_ext.preflight.toy import Toy

_UNSUPPORTED = f"""
    {SPLIT_FORWARD} fp8 fp4 loss_spike_factor grpo_filter_groups_with_same_reward langrl_env_config
    rl_partial_rollouts rl_rollout_only rl_inference_logprobs_is_correction te_precision_config_file
    moe_single_grouped_weight moe_single_grouped_bias
"""
# Megatron's own flags.
_RANGES = {
    "rl_default_top_k": Range(at_least=-1),
    "rl_default_temperature": Range(above=0),
    "rl_default_top_p": Range(at_least=0, at_most=1),
    "rl_prompts_per_eval": Range(at_least=1),
}
_USUAL_MICRO_BATCH = 8
_SAMPLED_ROWS = 1000
_TOY_REWARD = "megatron_ext.features.alignment.online.rewards:by_length"

Report = dict[str, Tensor]


class OnlineTask(Alignment):
    has_own_activations = True
    serves = Alignment.serves + " ".join(_RANGES)
    usual_rate = 1e-6

    sources: list[Source]
    make_sampler: Callable[..., Any] | None = None
    loop: RolloutLoop

    # What a method says.

    @property
    def prompts_per_batch(self) -> int:
        raise NotImplementedError

    @property
    def group_size(self) -> int:
        """The answers to each prompt."""
        return 1

    @property
    def epochs(self) -> int:
        """The passes over a rollout batch."""
        raise NotImplementedError

    @property
    def needs_reference(self) -> bool:
        raise NotImplementedError

    @property
    def needs_old_log_probs(self) -> bool:
        return True

    def measure(self, model: Any, rollouts: list[Rollout]) -> None:
        """Add what the method needs to new rollouts, beside their log-probabilities."""

    def set_targets(self, batch: list[Rollout]) -> None:
        """Give a whole rollout batch its advantages. Every rank does the same."""
        raise NotImplementedError

    def loss(
        self, model: Any, numbers: list[int], rollouts: list[Rollout]
    ) -> tuple[Tensor, Report]:
        """A micro-batch's part of the sum that is the step's loss, and more metrics."""
        raise NotImplementedError

    # The flags.

    @property
    def rollouts_per_batch(self) -> int:
        return self.prompts_per_batch * self.group_size

    @property
    def _reward_names(self) -> list[str]:
        return [*(self.args.reward_model or ()), *(self.args.reward_function or ())]

    @property
    def weights(self) -> list[float]:
        return self.args.reward_weights or [1.0] * len(self._reward_names)

    @property
    def answers_folder(self) -> Path | None:
        args = self.args
        if args.sample_answers_dir:
            return Path(args.sample_answers_dir)
        return Path(args.save, "answers") if args.save and "://" not in args.save else None

    def usual_flags(self) -> dict[str, Any]:
        args = self.args
        batch = args.global_batch_size or self.rollouts_per_batch
        micro_batch = math.gcd(_USUAL_MICRO_BATCH, batch // data_parallel_size(args))
        flags = {"global_batch_size": batch, "micro_batch_size": micro_batch, "eval_iters": 1}
        is_judged = args.patience or args.keep_best_checkpoints
        if is_judged and not self.command.user_wrote("validation_metric"):
            flags |= {"validation_metric": "reward", "validation_goal": "max"}
        return super().usual_flags() | flags

    def find_model(self) -> None:
        for dest, allowed in _RANGES.items():
            self.command.check_range(dest, allowed)
        super().find_model()

    def adapt(self) -> None:
        super().adapt()
        if length := sample_length(self.args):
            most = min(self.args.rollout_max_new_tokens, max(1, length // 2))
            self.command.set_default(rollout_max_new_tokens=most)

    def problems(self) -> Iterator[str]:
        args = self.args
        yield from super().problems()
        yield from self.command.refusing(_UNSUPPORTED, self.flag)
        names = self._reward_names
        if not names and not self.command.is_only_planned:
            yield Omission(f"{self.flag} needs --reward-model or --reward-function.")
        if len(set(names)) < len(names):
            yield "a reward is named twice. --reward-weights makes one count more."
        if len(self.weights) != len(names) or not all(map(math.isfinite, self.weights)):
            yield f"--reward-weights needs {len(names)} numbers, those of the models first."
        if names and not any(self.weights):
            yield "--reward-weights are all 0, so no answer would be better than another."
        if args.num_experts and args.tensor_model_parallel_size > 1:
            yield (
                f"{self.flag} cannot split a model with experts by --tensor-model-parallel-size. "
                "That needs sequence parallelism, which decoding lacks."
            )
        replicas = data_parallel_size(args)
        if self.prompts_per_batch < replicas:
            self.command.notices.append(
                f"only {self.prompts_per_batch} of the {replicas} replicas get a prompt to answer."
            )
        if self.rollouts_per_batch < replicas:
            yield Omission(
                f"a rollout batch has {self.rollouts_per_batch} answers for {replicas} replicas. "
                f"Raise --{self.task_name}-prompts-per-step."
            )
        elif (samples := self.rollouts_per_batch * self.epochs) % global_batch(args):
            yield (
                f"a rollout batch is trained on as {samples} samples ({self.prompts_per_batch} "
                f"prompts x {self.group_size} answers x {self.epochs} passes), which "
                f"--global-batch-size {global_batch(args)} does not divide."
            )
        if args.eval_iters > 1:
            reason = "a validation answers --rl-prompts-per-eval prompts once, so give 0 or 1"
            yield Problem(f"{self.command.spell('eval_iters')}: {reason}.", "eval_iters")
        if 0 < sample_length(args) <= args.rollout_max_new_tokens:
            yield (
                f"--rollout-max-new-tokens {args.rollout_max_new_tokens} leaves no room for a "
                f"prompt in --seq-length {sample_length(args)}."
            )

    def bytes_per_trained_weight(self) -> float:
        """The reference. Unlike the optimizer's state, it is not sharded."""
        args = self.args
        replicas = data_parallel_size(args) if args.use_distributed_optimizer else 1
        return (2 if args.bf16 or args.fp16 else 4) * replicas * self.needs_reference

    def shrink(self, toy: Toy) -> None:
        super().shrink(toy)
        toy.changes["rl_prompts_per_eval"] = 2
        toy.changes["rollout_max_new_tokens"] = min(4, self.args.rollout_max_new_tokens)
        if self.args.reward_model:
            toy.leave_out("reward_model reward_label reward_weights")
            toy.changes["reward_function"] = [*(self.args.reward_function or ()), _TOY_REWARD]

    # The files.

    @functools.cached_property
    def reader(self) -> AnswerReader:
        from megatron_ext.features.alignment.rows import PromptReader

        return self.open_reader(PromptReader)

    @functools.cached_property
    def splits(self) -> list[Rows]:
        from megatron_ext.features.alignment.splits import read_splits

        room = max(0, sample_length(self.args) - self.args.rollout_max_new_tokens)
        return read_splits(self.command, self.reader, room, "--seq-length less an answer's")

    def samples_per_epoch(self) -> float:
        return len(self.splits[0]) * self.group_size * self.epochs

    def open_files(self, inputs: Inputs) -> Iterator[str]:
        from megatron_ext.features.alignment.online import rewards

        args = self.args
        problems: list[str] = []
        self.sources = []
        for name in args.reward_model or ():
            with collecting(problems):
                self.sources.append(self._reward_model(name))
        for name in args.reward_function or ():
            with collecting(problems):
                self.sources.append(rewards.Function(name))
        if args.rollout_sampler:
            with collecting(problems):
                self.make_sampler = rewards.find_function("--rollout-sampler", args.rollout_sampler)
        with collecting(problems):
            problems += super().open_files(inputs)
            columns = self._columns()
            for source in self.sources:
                if isinstance(source, rewards.Function) and columns is not None:
                    problems += source.expect(columns)
        self.vocabulary = inputs.tokenizer.vocab_size  # Only these are sampled.
        yield from problems

    def _columns(self) -> set[str] | None:
        """Those of a sample of all rows, since one can have an empty cell. `None` without rows."""
        sampled = [
            rows.extra(index)["columns"]
            for rows in self.splits
            for index in range(0, len(rows), 1 + len(rows) // _SAMPLED_ROWS)
        ]
        return set().union(*sampled) if sampled else None

    def _reward_model(self, name: str) -> Source:
        from megatron_ext.features.alignment.online import rewards

        if rewards.is_checkpoint(name):
            return rewards.OwnModel(name, self.args)
        from megatron_ext.features.alignment.online.classifier import Classifier

        return Classifier(name, self.args.reward_label)

    # The run.

    def callbacks(self, run: Run) -> dict[str, Callback]:
        from megatron_ext.features.alignment.online.loop import RolloutLoop

        reference = Reference() if self.needs_reference else None
        self.loop = RolloutLoop(self, run, reference)
        callbacks = super().callbacks(run) | {"Rollouts": self.loop}
        return callbacks | {"Reference": reference} if reference else callbacks

    def datasets(self, run: Run, counts: Any, vp_stage: int | None) -> Any:
        """A training sample is its own number, and any other that of its split."""
        endless = Cycled(range(sys.maxsize), Split.train, 2**53, seed=None)
        held_out = [
            Cycled([number], split, counts[number], None) if len(self.splits[number]) else None
            for number, split in ((1, Split.valid), (2, Split.test))
        ]
        return [endless, *held_out]

    def forward_step(self, run: Run) -> Callable[..., Any]:
        def step(iterator: Iterator[Tensor], model: Any) -> tuple[Tensor, Callable[..., Any]]:
            numbers = next(iterator).tolist()
            if model.training:
                loss, report = self._train_on(model, numbers)
            else:
                loss = torch.zeros((), device=self.args.device)
                metrics = self.loop.validate(numbers[0])
                report = {name: ratio(loss + value, 1) for name, value in metrics.items()}
            return loss, lambda output: (output.clone(), report)

        return step

    def _train_on(self, model: Any, numbers: list[int]) -> tuple[Tensor, Report]:
        rollouts = [self.loop.rollout(number) for number in numbers]
        part, report = self.loss(model, numbers, rollouts)
        count = len(rollouts)
        zero = part.new_zeros(())
        # Megatron takes the mean of the micro-batches' losses, over all replicas.
        loss = part * (len(self.loop.step) / count)
        return loss, {
            "lm loss": ratio(loss * count, count),
            "reward": ratio(zero + sum(each.reward for each in rollouts), count),
            "answer length": ratio(zero + sum(len(each.answer) for each in rollouts), count),
            **report,
        }

    def log_probs(self, model: Any, packed: Packed) -> tuple[Tensor, Tensor]:
        """And entropies, of the distribution that is sampled from, before top-k and top-p."""
        return packed.log_probs(model, self.vocabulary, self.args.rl_default_temperature)

    @property
    def tokens_in_step(self) -> int:
        return sum(len(each.answer) for each in self.loop.step)


def clipped_losses(
    rollouts: list[Rollout], log_probs: Tensor, entropies: Tensor, below: float, above: float
) -> tuple[Tensor, Report]:
    """Each token's surrogate loss (arXiv 1707.06347), and the metrics that go with it."""
    device = log_probs.device
    known = rollouts[0].per_token
    # Without them, the batch is one step, and so this policy is the one that has sampled it.
    old = joined(rollouts, "old", device) if "old" in known else log_probs.detach()
    advantages = joined(rollouts, "advantages", device)
    ratios = (log_probs - old).exp()
    free = -advantages * ratios
    clipped = -advantages * ratios.clamp(1 - below, 1 + above)
    report = {
        "entropy": ratio(entropies.sum(), len(entropies)),
        "clipped share": ratio((clipped > free).sum(), len(free)),
    }
    if "reference" in known:
        report["kl"] = ratio((old - joined(rollouts, "reference", device)).sum(), len(rollouts))
    return torch.maximum(free, clipped), report
