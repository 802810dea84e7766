"""A fixed set of samples, repeated for as long as a run draws on it.

Upstream's loop resumes by sample number, so the order is a function of that number and the seed.
"""

from typing import Any

import numpy as np
import torch
from megatron.core.datasets.utils import Split


class Epochs:
    """An endless order of `count` things, shuffled anew for each pass."""

    def __init__(self, count: int, seed: int) -> None:
        self.count = count
        self.seed = seed
        self.epoch = -1

    def __getitem__(self, index: int) -> int:
        epoch, place = divmod(index, self.count)
        if epoch != self.epoch:
            self.epoch = epoch
            self.order = np.random.default_rng([self.seed, epoch]).permutation(self.count)
        return int(self.order[place])


class Cycled(torch.utils.data.Dataset):
    """A dataset of `length` samples, which repeats `samples`. A `seed` shuffles for training."""

    def __init__(self, samples: Any, split: Split, length: int, seed: int | None) -> None:
        self.samples = samples
        self.split = split
        self.length = length
        self.order = None
        if split == Split.train and seed is not None:
            self.order = Epochs(len(samples), seed)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        if self.order is None:
            return self.samples[index % len(self.samples)]
        return self.samples[self.order[index]]
