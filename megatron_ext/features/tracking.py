"""Weights & Biases and MLflow. Both get all that TensorBoard would, and our own records too."""

import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_wandb_writer

from megatron_ext.arguments.options import InToy, Options, option
from megatron_ext.compat.writer import with_writer
from megatron_ext.errors import RunFailure, require
from megatron_ext.feature import Feature
from megatron_ext.files.metrics import Record
from megatron_ext.launch.machine import Machine
from megatron_ext.rules.hardware import turn_off
from megatron_ext.training.run import Run

Send = Callable[[dict[str, float], int], None]
"""Takes metrics by name, and their step."""

_RUN_TAG = "megatron_ext.run"


@dataclass
class TrackingOptions(Options):
    """MLflow. W&B has Megatron's own flags."""

    mlflow_experiment: str | None = option(None, toy=InToy.DROPPED)
    """The experiment to record the run in. It turns MLflow on."""

    mlflow_run_name: str | None = option(None, needs="mlflow_experiment", toy=InToy.DROPPED)
    """By default, MLflow makes one up. A run that resumes in its own folder keeps its record."""

    mlflow_tracking_uri: str | None = option(None, needs="mlflow_experiment", toy=InToy.DROPPED)
    """MLflow's server or store. By default, MLFLOW_TRACKING_URI."""


class Tracking(Feature):
    name = "tracking"
    options = TrackingOptions
    switch = "mlflow_experiment"

    def is_on(self) -> bool:
        return bool(self.args.wandb_project or self.args.mlflow_experiment)

    def fit(self, machine: Machine) -> None:
        for dest, package in (("wandb_project", "wandb"), ("mlflow_experiment", "mlflow")):
            if getattr(self.args, dest) and not machine.has(package):
                turn_off(self.command, dest, f"the package {package}, which is not installed")

    def callbacks(self, run: Run) -> dict[str, Callback]:
        logger = run.config.logger
        if not (self.args.save or logger.wandb_save_dir):  # Upstream would put W&B's files there.
            logger.wandb_save_dir = self.args.tensorboard_dir or "."
        tracker = Tracker(run, TrackingOptions.from_args(self.args))
        run.recorders.append(tracker.record)
        return {"Tracker": tracker}


class Tracker(Callback):
    """Collects a step's metrics on the last rank, which has the loss, and sends them as one."""

    def __init__(self, run: Run, options: TrackingOptions) -> None:
        self.run = run
        self.options = options
        self.services: list[Send] = []
        self.step = 0
        self.pending: dict[str, float] = {}

    def on_setup_start(self, context: CallbackContext) -> None:
        identity = [self.run.saver.run]
        dist.broadcast_object_list(identity, 0)  # The one that checkpoints will store.
        if dist.get_rank() != dist.get_world_size() - 1:
            return
        if self.options.mlflow_experiment:
            flags = {
                each.flag.lstrip("-"): " ".join(each.values) or "true"
                for each in self.run.job.command.resolved
            }
            self.services.append(
                self.run.stack.enter_context(_mlflow(self.options, identity[0], flags))
            )
        self.run.stack.enter_context(with_writer(self._listening_to).applied())
        self.run.stack.callback(self._flush)

    def _listening_to(self, writer: Any) -> Any:
        if writer is None:
            from torch.utils.tensorboard import SummaryWriter

            folder = self.run.stack.enter_context(tempfile.TemporaryDirectory())
            writer = self.run.stack.enter_context(SummaryWriter(folder))
        write = writer.add_scalar

        def add_scalar(name: str, value: Any, step: int) -> None:
            write(name, value, step)
            if not name.endswith(" vs samples"):  # The same again, on another axis.
                self._add({name: float(value)}, step)

        writer.add_scalar = add_scalar
        return writer

    def record(self, record: Record) -> None:
        event = record["event"]
        names = record.keys() - {"event", "step", "time", "version"}
        values = {f"{event}/{name}": record[name] for name in names if record[name] is not None}
        self._add(values, record["step"])

    def _add(self, values: dict[str, float], step: int) -> None:
        if values and (wandb := get_wandb_writer()) and wandb.run:  # It does its own collecting.
            wandb.log(values, step)
        if step != self.step:
            self._flush()
        self.step = step
        self.pending |= values

    def _flush(self) -> None:
        for send in self.services if self.pending else []:
            send(self.pending, self.step)
        self.pending = {}


@contextmanager
def _mlflow(options: TrackingOptions, identity: str, flags: dict[str, str]) -> Iterator[Send]:
    mlflow = require("mlflow", "--mlflow-experiment", "mlflow")
    try:
        client = mlflow.MlflowClient(options.mlflow_tracking_uri)
        run = _open_run(client, options, identity, flags)
    except mlflow.MlflowException as error:
        raise RunFailure(f"MLflow: {error.message}") from error

    def send(values: dict[str, float], step: int) -> None:
        now = round(time.time() * 1000)
        metrics = [
            mlflow.entities.Metric(re.sub(r"[^\w\-. /]", "_", name), value, now, step)
            for name, value in values.items()
        ]
        # In the background, so that a slow or absent server costs the run nothing.
        client.log_batch(run, metrics, synchronous=False)

    status = "FAILED"
    try:
        yield send
        status = "FINISHED"
    except SystemExit as stop:  # That is how --exit-interval ends a run.
        status = "FAILED" if stop.code else "FINISHED"
        raise
    finally:
        client.set_terminated(run, status)


def _open_run(client: Any, options: TrackingOptions, identity: str, flags: dict[str, str]) -> str:
    """The id of the run that an earlier start has made, or else of a new one."""
    found = client.get_experiment_by_name(options.mlflow_experiment)
    experiment = (
        found.experiment_id if found else client.create_experiment(options.mlflow_experiment)
    )
    for earlier in client.search_runs(
        [experiment], max_results=1, filter_string=f"tags.`{_RUN_TAG}` = {identity!r}"
    ):
        client.update_run(earlier.info.run_id, status="RUNNING")
        return earlier.info.run_id
    run = client.create_run(experiment, tags={_RUN_TAG: identity}, run_name=options.mlflow_run_name)
    for name, value in flags.items():
        if name != "mlflow-tracking-uri":  # It can hold a password.
            client.log_param(run.info.run_id, name, value)
    return run.info.run_id
