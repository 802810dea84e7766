"""An exponential moving average of the trained weights.

With the distributed optimizer, a rank averages and saves only the share that it updates.
Checkpoints hold the average under the weights' own keys, so it loads in any layout.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback, CallbackContext
from torch import Tensor

from megatron_ext.checkpoints.finding import find_step
from megatron_ext.errors import UsageError
from megatron_ext.features.ema.spans import span_entries
from megatron_ext.files.versions import require_known_version

VERSION = 1
NAME = "EMA"
FOLDER = f"callbacks/{NAME}"
"""Within a step's folder."""


def average_in(step: Path) -> Path:
    if not (step / FOLDER).is_dir():
        raise UsageError(f"--use-ema: {step} has no average. Train with --ema-decay.")
    return step / FOLDER


def seed_folder(path: str) -> Path:
    step = find_step(path, None, [])
    if step is None or not (step / "metadata.json").exists():
        raise UsageError(f"--ema-seed-checkpoint {path}: no torch_dist checkpoint there.")
    return step / FOLDER if (step / FOLDER).is_dir() else step


def _entries(models: list[Any]) -> Iterator[tuple[str, Any]]:
    """The checkpoint entry of each parameter."""
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    for number, model in enumerate(models):
        for name, entry in model.sharded_state_dict(metadata=metadata).items():
            is_tensor = isinstance(entry, ShardedTensor | ShardedTensorFactory)
            if is_tensor and isinstance(entry.data, torch.nn.Parameter):
                yield f"{number}.{name}", entry


@dataclasses.dataclass
class _Share:
    """The part of one parameter that this rank averages."""

    parameter: Tensor
    span: slice = dataclasses.field(default_factory=lambda: slice(0, None))
    replica: int | None = None
    """This rank's number among those with the same part. `None` if the part is the whole."""

    def __post_init__(self) -> None:
        self.average = self.current().clone()

    def current(self) -> Tensor:
        """The optimizer's fp32 copy where it has one, since bf16 hides small steps."""
        main = getattr(self.parameter, "main_param", None)
        whole = self.parameter.detach().view(-1)
        return (whole[self.span] if main is None else main.detach().view(-1)).float()


def load_average(models: list[Any], step: Path) -> None:
    """Straight into the trained weights. Frozen ones have no average."""
    folder = str(average_in(step))
    stored = dist_checkpointing.load_tensors_metadata(folder)
    wanted = {
        name: list(span_entries(entry, entry.data.detach().view(-1), 0, None))
        for name, entry in _entries(models)
        if entry.key in stored
    }
    dist_checkpointing.load(wanted, folder)


@dataclasses.dataclass(eq=False)
class Averager(Callback):
    decay: float
    start_step: int
    interval: int
    seed: str | None
    """A checkpoint that the average starts from."""
    resumed: Path | None

    def on_data_init_start(self, context: CallbackContext) -> None:
        self.models = unwrap_model(context.model)
        spans = dict(_optimizer_shares(context.optimizer))
        self.shares = {
            parameter: _Share(parameter, *spans.get(parameter, ()))
            for model in self.models
            for parameter in model.parameters()
            if parameter.requires_grad
        }
        is_saved = self.resumed and (self.resumed / FOLDER).is_dir()
        if self.seed and not is_saved:
            self._load_seed(self.seed)

    def _load_seed(self, path: str) -> None:
        folder = str(seed_folder(path))
        stored = dist_checkpointing.load_tensors_metadata(folder)
        keys = {entry.key for _, entry in _entries(self.models) if entry.data in self.shares}
        if not keys <= stored.keys():
            raise UsageError(f"--ema-seed-checkpoint {path} lacks some of the weights.")
        dist_checkpointing.load(self._averages(), folder)

    def on_train_step_end(self, context: CallbackContext) -> None:
        since = context.train_state.iteration + 1 - self.start_step
        if since <= 0 and not self.seed:
            self._move_towards_weights(1)  # Until it starts, the average is the weights.
        elif since > 0 and since % self.interval == 0 and not context.skipped_iter:
            self._move_towards_weights(1 - self.decay)

    def _move_towards_weights(self, fraction: float) -> None:
        for share in self.shares.values():
            share.average.lerp_(share.current(), fraction)

    def _averages(self) -> dict[str, list[ShardedTensor]]:
        """Checkpoint entries that are views of this rank's averages, so nothing is gathered."""
        averages = {}
        for name, entry in _entries(self.models):
            share = self.shares.get(entry.data)
            if share and len(share.average):
                entries = span_entries(entry, share.average, share.span.start, share.replica)
                averages[name] = list(entries)
        return averages

    def state_dict(self) -> dict[str, Any]:
        return {"version": torch.tensor(VERSION), "averages": self._averages()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The loader has already written the averages, through the views."""
        require_known_version(int(state["version"]), VERSION, "the average")


def _optimizer_shares(optimizer: Any) -> Iterator[tuple[Tensor, tuple[slice, int]]]:
    for part in getattr(optimizer, "chained_optimizers", [optimizer]):
        if not isinstance(part, DistributedOptimizer) or part.is_stub_optimizer:
            continue
        for parameter in (each for buffer in part.buffers for each in buffer.param_index_map):
            span = slice(0, 0)
            if parameter in part.model_param_gbuf_map:
                own = part._get_model_param_range_map(parameter)["param"]
                span = slice(own.start, own.end)
            yield parameter, (span, part.distributed_optimizer_instance_id)
