"""A NaN or Inf never reaches the weights. The run stops, or goes back and skips that batch.

All ranks learn of it at the same step, from the gradient's norm. So Megatron's own checks, which
wait for the device in each micro-batch and stop one rank alone, are not needed.
"""

import copy
import math
import os
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.rerun_state_machine import RerunState, get_rerun_state_machine
from megatron.training.callbacks import Callback, CallbackContext

from megatron_ext.arguments.options import InToy, Options, option
from megatron_ext.checkpoints.folders import step_of
from megatron_ext.errors import Restart, RunStopped
from megatron_ext.feature import Feature, Save
from megatron_ext.features.recovery import rollbacks
from megatron_ext.features.recovery.param_groups import parts_of
from megatron_ext.features.recovery.update_guard import UpdateGuard, tolerate_repeated_hooks
from megatron_ext.training.report import print_once
from megatron_ext.training.run import Run

_RECENT_STEPS = 50
_FEWEST_RECENT_STEPS = 5
_MOST_IN_A_ROW = 10
# These ask for Megatron's own diagnosis, which runs a suspicious step again.
_RERUNS = "error_injection_rate check_for_spiky_loss result_rejected_tracker_filename"


@dataclass
class RollbackOptions(Options):
    """What a run does when it diverges."""

    max_rollbacks: int = option(0, at_least=0, toy=InToy.DROPPED)
    """How often a run may go back to its last checkpoint by itself, and skip the step that had a
    NaN or a spike. It implies --auto-resume."""

    rollback_skip_steps: int = option(1, at_least=1, needs="max_rollbacks", toy=InToy.DROPPED)
    """How many steps a rollback skips: the one that failed, and those just before it."""

    loss_spike_factor: float | None = option(None, above=1, toy=InToy.DROPPED)
    """A loss above this many times the median of the last 50 steps counts as a NaN does."""


class Divergence(Feature):
    name = "divergence"
    options = RollbackOptions
    switch = "max_rollbacks"
    watch: "Watch | None" = None
    past: tuple[rollbacks.Rollback, ...] = ()

    def is_on(self) -> bool:
        return True

    def set_defaults(self) -> None:
        if getattr(self.args, "max_rollbacks", 0) and self.args.save:
            self.args.auto_resume = True

    @property
    def _continues_in_place(self) -> bool:
        args = self.args
        is_same = args.load and os.path.realpath(args.load) == os.path.realpath(args.save)
        return args.auto_resume or bool(is_same and not args.finetune)

    @property
    def _wants_reruns(self) -> bool:
        is_typed = self.command.given("rerun_mode") or any(
            map(self.command.changed, _RERUNS.split())
        )
        return is_typed and self.args.rerun_mode != "disabled"

    def adapt(self) -> None:
        args = self.args
        if not (args.save and self.command.opens_files and self._continues_in_place):
            return
        self.past = tuple(rollbacks.read(args.save))
        if steps := {step for each in self.past for step in each.skipped}:
            args.iterations_to_skip = sorted({*args.iterations_to_skip, *steps})
            self.command.notices.append(
                f"{Path(args.save, rollbacks.NAME)} skips {len(steps)} of this run's steps, the "
                f"last of them step {max(steps)}."
            )

    def problems(self) -> Iterator[str]:
        if not getattr(self.args, "max_rollbacks", 0):
            return
        if not self.args.save or "://" in self.args.save:
            yield "--max-rollbacks needs --save, on a file system."
        unfit = (
            "sequence_packing_scheduler no_save_optim non_persistent_ckpt_type freeze_all_layers"
        )
        if self._wants_reruns:
            yield (
                "--max-rollbacks does not support Megatron's reruns of a suspicious step. Pass "
                "--rerun-mode disabled."
            )
        yield from self.command.refusing(unfit, "--max-rollbacks")

    def callbacks(self, run: Run) -> dict[str, Callback]:
        args = self.args
        if args.skip_train or args.fake_process_group:
            return {}
        if args.save and args.rank == 0 and not self._continues_in_place:
            rollbacks.set_aside(args.save)
        kind = WatchForSpikes if args.loss_spike_factor else Watch
        self.watch = kind(run, RollbackOptions.from_args(args), self.past, self._wants_reruns)
        return {"Divergence": self.watch}

    def around_save(self, save: Save) -> Save:
        def save_if_sound(
            step: int, model: Any, optimizer: Any, *args: Any, **options: Any
        ) -> None:
            if self.watch is None or optimizer is None or self.watch.may_save(step, optimizer):
                save(step, model, optimizer, *args, **options)

        return save_if_sound


class Watch(Callback):
    def __init__(
        self,
        run: Run,
        options: RollbackOptions,
        past: tuple[rollbacks.Rollback, ...],
        wants_reruns: bool,
    ) -> None:
        self.run = run
        self.options = options
        self.past = past
        self.wants_reruns = wants_reruns
        self.device = run.job.command.args.device
        self.guard: UpdateGuard | None = None
        self.in_a_row = 0
        config = run.config
        self.stops_on_nan = True
        # A captured update cannot be called off, and a frozen model has no gradient to go by.
        self.can_guard = not (
            config.optimizer.optimizer_cuda_graph or config.train.freeze_all_layers
        )
        self.first_states: list[tuple[Any, Any]] = []
        if not wants_reruns:
            config.rerun_state_machine.rerun_mode = "disabled"

    def on_setup_start(self, context: CallbackContext) -> None:
        config = self.run.config
        self.stops_on_nan = (
            config.rerun_state_machine.check_for_nan_in_loss
        )  # Not with fp16's scaling.
        if (self.can_guard or self.options.max_rollbacks) and not self.wants_reruns:
            config.rerun_state_machine.check_for_nan_in_loss = False
            config.ddp.check_for_nan_in_grad = False

    def on_train_start(self, context: CallbackContext) -> None:
        if self.can_guard and context.optimizer is not None:
            self.guard = UpdateGuard(context.optimizer)
        if self.options.max_rollbacks and not self.run.saver.newest:
            # A restart makes our callbacks anew. The caller's last, with no checkpoint to load.
            self.first_states = [
                (each, copy.deepcopy(each.state_dict()))
                for each in self.run.callbacks
                if hasattr(each, "state_dict") and not each.__module__.startswith("megatron_ext.")
            ]
        if self.run.config.optimizer.overlap_param_gather:
            tolerate_repeated_hooks(context.model)
        if context.train_state.iteration + 1 in self.run.config.train.iterations_to_skip:
            # A checkpoint can ask for the very step that is now skipped to be run again.
            reruns = get_rerun_state_machine()
            reruns.state, reruns.data_iterator_checkpoints = RerunState.NOT_RUNNING_YET, None

    def on_train_step_end(self, context: CallbackContext) -> None:
        step = context.train_state.iteration + 1
        loss, has_bad_gradient = self._shared(context)
        if loss is not None and not math.isfinite(loss):
            self._on_not_finite(step, f"its loss is {loss}")
        elif has_bad_gradient:
            self._on_not_finite(step, "its gradient has a NaN or an Inf")
        else:
            self.in_a_row = 0
            if loss is not None:
                self.check_for_spike(step, loss)

    def check_for_spike(self, step: int, loss: float) -> None:
        """For a loss that is finite."""

    def _shared(self, context: CallbackContext) -> tuple[float | None, bool]:
        """The loss, which only the last stage has, and whether any rank has refused to update."""
        values = torch.zeros(3, device=self.device)
        if "lm loss" in context.loss_dict and dist.get_rank() == dist.get_world_size() - 1:
            values[0] = torch.as_tensor(context.loss_dict["lm loss"]).sum()
            values[1] = 1
        values[2] = bool(self.guard and self.guard.take_refusal())
        dist.all_reduce(values)
        loss, has_loss, refusals = values.tolist()
        # A step whose every token is masked reports 0 / 0.
        has_no_tokens = self.guard and self.guard.had_no_gradient and not context.skipped_iter
        is_known = has_loss and not (math.isnan(loss) and has_no_tokens)
        return loss if is_known else None, refusals > 0

    def _on_not_finite(self, step: int, reason: str) -> None:
        self.in_a_row += 1
        if self.stops_on_nan or self.options.max_rollbacks or self.guard is None:
            self.diverge(step, reason)
        if self.in_a_row >= _MOST_IN_A_ROW:
            self._stop(f"the {self.in_a_row} steps up to step {step} all had a NaN or an Inf.")
        print_once(f"step {step} is not finite: {reason}. No NaN or Inf goes into the weights.")

    def diverge(self, step: int, reason: str) -> None:
        run, limit = self.run, self.options.max_rollbacks
        run.saver.finish()
        if len(self.past) >= limit:
            more = (
                f"raise --max-rollbacks, whose {limit} are used"
                if limit
                else "pass --max-rollbacks"
            )
            self._stop(
                f"the run diverged in step {step}: {reason}. To pass over that batch, start again "
                f"with --skip-batches {step}, or {more}."
            )
        back_to = (run.saver.newest and step_of(run.saver.newest)) or 0
        first = max(back_to + 1, step + 1 - self.options.rollback_skip_steps)
        rollback = rollbacks.Rollback(step, reason, back_to, list(range(first, step + 1)))
        if dist.get_rank() == 0:
            rollbacks.write(run.config.checkpoint.save, [*self.past, rollback])
        dist.barrier()
        steps = f"step {step}" if first == step else f"steps {first} to {step}"
        message = (
            f"the run diverged in step {step}: {reason}. It goes back to step {back_to} and skips "
            f"{steps} (rollback {len(self.past) + 1} of {limit})."
        )
        print_once(message)
        self._prepare_for_restart()
        raise Restart("a script of your own cannot restart itself. Start it again to roll back.")

    def _prepare_for_restart(self) -> None:
        if not self.run.saver.newest:
            for callback, state in self.first_states:
                callback.load_state_dict(state)
        if self.run.config.model.transformer.tp_comm_overlap:
            from transformer_engine.pytorch.module.base import destroy_ub

            destroy_ub()  # Its buffers refuse to be set up twice.

    def _stop(self, what: str) -> None:
        self.run.saver.finish()
        raise RunStopped(f"{what} {self.run.saver.resume_hint()}")

    @torch.no_grad()
    def may_save(self, step: int, optimizer: Any) -> bool:
        train, interval = self.run.config.train, self.run.config.checkpoint.save_interval
        is_last = step >= train.train_iters or step % (train.exit_interval or math.inf) == 0
        if self.in_a_row and interval and step % interval == 0 and not is_last:
            print_once(f"step {step} is not saved, since its weights may be what caused the NaN.")
            return False
        # The optimizer's, since between steps FSDP has freed the memory of the model's.
        weights = [each for part in parts_of(optimizer) for each in part.get_parameters()]
        local = (each.to_local() if hasattr(each, "to_local") else each for each in weights)
        bad = torch.zeros((), dtype=torch.int64, device=self.device)
        for weight in local:
            if type(weight) in (torch.Tensor, torch.nn.Parameter):  # Not those that are quantised.
                bad += ~weight.isfinite().all()
        dist.all_reduce(bad)
        if bad:
            self._stop(f"the weights after step {step} are not finite, so they are not saved.")
        return True


class WatchForSpikes(Watch):
    has_optional_state = True
    recent: tuple[float, ...] = ()

    def check_for_spike(self, step: int, loss: float) -> None:
        factor = self.options.loss_spike_factor
        if factor and len(self.recent) >= _FEWEST_RECENT_STEPS:
            usual = statistics.median(self.recent)
            if loss > factor * usual > 0:
                self.diverge(step, f"its loss of {loss:.4g} is above {factor:g} times {usual:.4g}")
        self.recent = (*self.recent, loss)[-_RECENT_STEPS:]

    def state_dict(self) -> dict[str, Any]:
        return {"recent": list(self.recent)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.recent = tuple(state["recent"])
