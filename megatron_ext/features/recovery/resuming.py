"""A resumed run does what its flags say, tells what was reset, and ends where it should."""

from collections.abc import Iterator
from typing import Any

from megatron.core import num_microbatches_calculator
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_train_state

from megatron_ext.checkpoints.loading import Load
from megatron_ext.compat.on_demand import no_transition_when
from megatron_ext.feature import Feature
from megatron_ext.features.recovery.changes import SCHEDULE, Changes
from megatron_ext.features.recovery.param_groups import GroupSettings
from megatron_ext.features.recovery.samples import DataOrder, long_enough
from megatron_ext.job.inputs import Inputs
from megatron_ext.toolkit.ramps import rest_of_ramp
from megatron_ext.training.run import Run


class Resuming(Feature):
    name = "resuming"
    changes: Changes | None = None
    """Of a resumed run."""
    run: Run | None = None
    groups: GroupSettings | None = None
    order: DataOrder | None = None

    def is_on(self) -> bool:
        return True

    def open_files(self, inputs: Inputs) -> Iterator[str]:
        if inputs.checkpoint and inputs.checkpoint.is_resumed:
            self.changes = Changes(self.command, inputs.configs, inputs.checkpoint)
            if not self.args.skip_train:
                self.command.notices += self.changes.notes()
            yield from self.changes.problems()

    def callbacks(self, run: Run) -> dict[str, Callback]:
        if self.args.skip_train:
            return {}
        self.run = run
        self.length = Length(run)
        callbacks: dict[str, Callback] = {"Length": self.length}
        if self.changes and run.config.checkpoint.load_optim:
            callbacks["Schedule"] = Schedule(run, self.changes)
        if self._reads_in_order and self.command.reads_data and not self.command.has_callers_step:
            callbacks["DataOrder"] = self.order = DataOrder()
        return callbacks

    @property
    def _reads_in_order(self) -> bool:
        """Whether a sample's place in the dataset is the number that came before it."""
        is_sequential = self.args.dataloader_type in (None, "single")
        return is_sequential and not self.args.phase_transition_iterations

    def before_load(self, load: Load) -> None:
        if self.run and self.changes and load.optimizer is not None:
            self.groups = GroupSettings(load.optimizer)
            # With this, Megatron would give every group the one rate, and forget skipped steps.
            self.run.config.scheduler.override_opt_param_scheduler = False

    def after_load(self, load: Load) -> None:
        if self.run is None:
            return
        if self.groups:
            self.groups.restore()
            self.groups = None
            overrides = self.args.override_opt_param_scheduler
            self.run.config.scheduler.override_opt_param_scheduler = overrides
        self.length.settle()

    def around_datasets(self, datasets: Any) -> Any:
        if self.order:
            self.order.watch(datasets[0])
        if self.run and self._reads_in_order and get_train_state().iteration:
            return long_enough(datasets, self.run.config)
        return datasets


class Schedule(Callback):
    def __init__(self, run: Run, changes: Changes) -> None:
        self.config = run.config
        self.changes = changes

    def on_setup_start(self, context: CallbackContext) -> None:
        """The old schedule becomes this run's own, so that its checkpoints describe it truly."""
        if self.config.scheduler.use_checkpoint_opt_param_scheduler:
            for section, field in SCHEDULE:
                settings = getattr(self.config, section)
                setattr(
                    settings, field, self.changes.stored(section, field, getattr(settings, field))
                )

    def on_data_init_start(self, context: CallbackContext) -> None:
        if context.scheduler is None:
            return
        has_new_schedule = not self.changes.checkpoint.run_config or self.changes.of_settings(
            SCHEDULE
        )
        if self.config.scheduler.override_opt_param_scheduler and has_new_schedule:
            context.scheduler.num_steps = context.train_state.consumed_train_samples
        context.scheduler.step(increment=0)


class Length(Callback):
    """Megatron counts --train-samples in steps of today's size, and lets a ramp overrun it."""

    def __init__(self, run: Run) -> None:
        self.train = run.config.train
        self.schedule: list[tuple[int, int]] | None = None
        if self.train.train_samples and self.train.step_batch_size_schedule:
            run.stack.enter_context(no_transition_when(self._is_short_step).applied())
        self.short_from: int | None = None

    def _is_short_step(self) -> bool:
        return get_train_state().consumed_train_samples == self.short_from

    def on_setup_start(self, context: CallbackContext) -> None:
        self.settle()

    def settle(self) -> None:
        train, state = self.train, get_train_state()
        if not train.train_samples:
            return
        if not train.step_batch_size_schedule:
            # A batch that is decreased to fit the ranks still takes a whole step of the run.
            consumed = state.consumed_train_samples
            if train.decrease_batch_size_if_needed:
                consumed = max(consumed, state.iteration * train.global_batch_size)
            left = max(0, train.train_samples - consumed)
            train.train_iters = state.iteration + left // train.global_batch_size
            return
        sizes: Any = num_microbatches_calculator._GLOBAL_NUM_MICROBATCHES_CALCULATOR
        self.schedule = self.schedule or sizes.schedule
        unit = sizes.micro_batch_times_data_parallel_size
        rest = rest_of_ramp(self.schedule, state.consumed_train_samples, train.train_samples, unit)
        train.train_iters = state.iteration + rest.steps
        sizes.schedule, self.short_from = self.schedule, None
        if rest.short_batch:
            self.short_from = rest.end - rest.short_batch
            earlier = [each for each in self.schedule if each[0] < self.short_from]
            sizes.schedule = [*earlier, (self.short_from, rest.short_batch)]
