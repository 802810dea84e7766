"""A resumed run's samples: whether they are in the order that they had, and whether they last."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from megatron.training.callbacks import Callback
from megatron.training.config import PretrainConfigContainer
from megatron.training.global_vars import get_train_state

from megatron_ext.training.report import print_once


class Prolonged(torch.utils.data.Dataset):
    """A dataset that starts again after its last sample."""

    def __init__(self, dataset: Any, length: int) -> None:
        self.dataset = dataset
        self.length = length
        self.split = getattr(dataset, "split", getattr(dataset, "index_split", None))

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index % len(self.dataset)]


def long_enough(datasets: Any, config: PretrainConfigContainer) -> Any:
    """Megatron sizes them as if the flags had never changed, and wants a sample to be left."""
    train, valid, test = datasets
    state, validation = get_train_state(), config.validation
    steps = max(0, config.train.train_iters - state.iteration)
    end = state.consumed_train_samples + steps * config.train.global_batch_size
    end = min(end, config.train.train_samples or end)
    if steps and _is_shorter(train, end):
        print_once(
            f"this run needs {end:,} samples in all, and its data was laid out for "
            f"{len(train):,}. The rest repeat the first ones."
        )
    train = _at_least(train, max(end, state.consumed_train_samples + 1))
    if not (validation.full_validation or isinstance(valid, list)):
        interval = validation.eval_interval or config.train.train_iters
        rounds = steps // interval + 2  # One more can fall among the steps, and one follows them.
        batch = validation.eval_global_batch_size or config.train.global_batch_size
        wanted = rounds * validation.eval_iters * batch
        valid = _at_least(valid, state.consumed_valid_samples + max(1, wanted))
    return train, valid, test


def _is_shorter(dataset: Any, length: int) -> bool:
    return hasattr(dataset, "__len__") and 0 < len(dataset) < length


def _at_least(dataset: Any, length: int) -> Any:
    return Prolonged(dataset, length) if _is_shorter(dataset, length) else dataset


class DataOrder(Callback):
    """Stores a checksum of the last samples that were trained on, and looks for them again.

    More than flags decides their order: a longer run can be shuffled anew, and a corpus can grow.
    """

    has_optional_state = True
    _SAMPLES = 4

    def __init__(self) -> None:
        self.dataset: Any = None
        self.stored: int | None = None

    def watch(self, dataset: Any) -> None:
        if dataset is None or self.dataset is not None:
            return
        self.dataset = dataset
        if self.stored not in (None, self._checksum()):
            print_once(
                "the samples are not in the order that they had before this start, so some will "
                "be repeated and some missed. Other data does that, and so does another length "
                "once the run is longer than a corpus."
            )

    def _checksum(self) -> int | None:
        if not _is_shorter(self.dataset, 2**62):
            return None
        consumed = get_train_state().consumed_train_samples
        checksum = 0
        for index in range(max(0, consumed - self._SAMPLES), consumed):
            sample = self.dataset[index % len(self.dataset)]
            tokens = sample.get("tokens") if isinstance(sample, Mapping) else None
            if not isinstance(tokens, torch.Tensor | np.ndarray):  # A task's samples are its own.
                return None
            checksum = zlib.crc32(np.asarray(tokens, dtype="<i8").tobytes(), checksum)
        return checksum

    def state_dict(self) -> dict[str, Any]:
        return {"checksum": self._checksum()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stored = state["checksum"]
