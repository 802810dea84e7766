"""Rollouts inside Megatron's loop.

Before a step whose samples no rollout batch covers, a new one is collected. A sample's number then
says which rollout it is. A checkpoint holds what is left of the batch, so any step can be resumed.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.num_microbatches_calculator import get_current_global_batch_size
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_train_state
from megatron.training.training import force_param_sync
from torch import Tensor

from megatron_ext.errors import print_notices
from megatron_ext.features.alignment.online.collecting import Collected, Collector, record
from megatron_ext.features.alignment.online.reference import Reference
from megatron_ext.features.alignment.online.rollouts import Rollout
from megatron_ext.features.alignment.online.sampling import OwnDecoder, RolloutDecoding
from megatron_ext.features.alignment.packing import Packed
from megatron_ext.files.atomic import write_atomically
from megatron_ext.files.text import strict_json
from megatron_ext.files.versions import require_known_version
from megatron_ext.inference.model import LanguageModel
from megatron_ext.toolkit.cycling import Epochs
from megatron_ext.training.report import MEAN_LENGTH
from megatron_ext.training.run import Run

if TYPE_CHECKING:
    from megatron_ext.features.alignment.online.task import OnlineTask

VERSION = 1


class RolloutLoop(Callback):
    def __init__(self, task: OnlineTask, run: Run, reference: Reference | None) -> None:
        self.task = task
        self.run = run
        self.reference = reference
        self.prompts = Epochs(len(task.splits[0]), task.args.seed)
        self.first = 0
        """The number of the sample at which the batch began."""
        self.drawn = 0
        """The prompts that have been used or skipped."""
        self.batch: list[Rollout] = []
        self.step: list[Rollout] = []
        """Those of the step under way, on all ranks."""
        self.held_out: dict[str, float] | None = None

    def on_data_init_start(self, context: CallbackContext) -> None:
        task, args = self.task, self.task.args
        (self.model,) = context.model
        for source in task.sources:
            source.load(self.run.job)
        policy = LanguageModel.in_job(self.run.job, context.model)
        policy.turn_ends = task.reader.encoder.stop_tokens()
        options = RolloutDecoding(
            max_new_tokens=args.rollout_max_new_tokens,
            temperature=args.rl_default_temperature,
            top_k=args.rl_default_top_k if args.rl_default_top_k > 0 else None,
            top_p=args.rl_default_top_p or None,
        )
        if task.make_sampler:
            sampler = task.make_sampler(policy, options)
        else:
            sampler = OwnDecoder(policy, options, args.rollout_batch_size)
            if not policy.has_cache and args.rank == 0:
                print_notices(["this model's attention has no cache, so rollouts will be slow."])
        self.collect = Collector(
            sampler, task.sources, task.weights, policy.tokenizer, options.max_new_tokens
        )

    # Training.

    def on_train_step_start(self, context: CallbackContext) -> None:
        start = context.train_state.consumed_train_samples
        samples = range(start, start + get_current_global_batch_size())
        if samples.stop > self._end:
            if self.task.args.overlap_param_gather:  # Decoding passes by the hooks that would wait.
                force_param_sync(context.model, context.optimizer)
            self._next_batch(start)
        self.step = [self.rollout(number) for number in samples]
        lengths = (len(each.prompt) + len(each.answer) for each in self.step)
        context.user_state[MEAN_LENGTH] = statistics.fmean(lengths)

    @property
    def _end(self) -> int:
        return self.first + len(self.batch) * self.task.epochs

    def rollout(self, number: int) -> Rollout:
        """That of a sample. Each pass over the batch has its own order."""
        return self.batch[self.order[number - self.first]]

    def _begin(self, first: int, batch: list[Rollout]) -> None:
        self.first = first
        self.batch = batch
        self.order = Epochs(len(batch), self.task.args.seed + first)

    def _next_batch(self, first: int) -> None:
        task = self.task
        skipped = max(0, first - self._end)  # A skipped step skips its prompts too.
        self.drawn += skipped // (task.group_size * task.epochs)
        indices = [self.prompts[self.drawn + number] for number in range(task.prompts_per_batch)]
        self.drawn += len(indices)
        key = [task.args.seed, 0, first]
        with self._evaluating():
            found = self.collect(task.splits[0], indices, task.group_size, key, self._for_training)
        self._begin(first, [each.rollout for each in found])
        task.set_targets(self.batch)

    def _for_training(self, rollouts: list[Rollout]) -> None:
        self._record_log_probs(rollouts, self.task.needs_old_log_probs)
        self.task.measure(self.model, rollouts)

    def _record_log_probs(self, rollouts: list[Rollout], of_the_policy: bool) -> None:
        def log_probs(packed: Packed) -> Tensor:
            return self.task.log_probs(self.model, packed)[0]

        size = self.task.args.micro_batch_size
        if of_the_policy:
            record(rollouts, "old", size, log_probs)
        if self.reference:
            with self.reference.in_place():
                record(rollouts, "reference", size, log_probs)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        was_training = self.model.training
        self.model.eval()
        with torch.no_grad():
            yield
        self.model.train(was_training)

    def state_dict(self) -> dict[str, Any]:
        is_spent = get_train_state().consumed_train_samples >= self._end
        rollouts = [] if is_spent else [each.as_state() for each in self.batch]
        first = self._end if is_spent else self.first
        state = {"version": VERSION, "first": first, "drawn": self.drawn, "rollouts": rollouts}
        return state | {"temperature": self.task.args.rl_default_temperature}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require_known_version(state["version"], VERSION, "the rollouts")
        self.drawn = state["drawn"]
        batch = [Rollout.from_state(each) for each in state["rollouts"]]
        has_all = not self.reference or all("reference" in each.per_token for each in batch)
        is_alike = state["temperature"] == self.task.args.rl_default_temperature
        # Under a new KL penalty or temperature, its log-probabilities are of no use.
        self._begin(state["first"], batch if has_all and is_alike else [])

    # Validation.

    def on_eval_step_start(self, context: CallbackContext) -> None:
        self.held_out = None

    on_test_step_start = on_eval_step_start

    def validate(self, split: int) -> dict[str, float]:
        """One answer to each of a split's first prompts. The seeds are the same each time."""
        if self.held_out is not None:  # Another micro-batch has asked.
            return self.held_out
        args = self.task.args
        rows = self.task.splits[split]
        indices = list(range(min(len(rows), args.rl_prompts_per_eval)))
        has_reference = self.reference is not None
        with self._evaluating():
            found = self.collect(
                rows,
                indices,
                1,
                [args.seed, split],
                lambda rollouts: self._record_log_probs(rollouts, has_reference),
            )
        rollouts = [each.rollout for each in found]
        self.held_out = {
            "reward": statistics.fmean(each.reward for each in rollouts),
            "answer length": statistics.fmean(len(each.answer) for each in rollouts),
        }
        if has_reference:
            self.held_out["kl"] = statistics.fmean(map(kl_of, rollouts))
        if self.task.answers_folder and dist.get_rank() == 0:
            name = f"{('validation', 'test')[split - 1]}_{get_train_state().iteration:07d}.jsonl"
            _write_answers(self.task.answers_folder / name, found)
        return self.held_out


def kl_of(rollout: Rollout) -> float:
    """An estimate of the answer's KL from the reference, when it was sampled."""
    return float(np.sum(rollout.per_token["old"] - rollout.per_token["reference"], dtype=float))


def _write_answers(path: Path, found: list[Collected]) -> None:
    records = (
        {
            "prompt": each.answer.row["asked"]["prompt"],
            "completion": each.answer.text,
            "reward": each.rollout.reward,
            "rewards": each.rewards,
        }
        for each in found
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, "".join(f"{strict_json(each)}\n" for each in records).encode())
    except OSError as error:  # No reason to give up the steps since the last save.
        print_notices([f"cannot write {path}: {error.strerror}. Training goes on."])
