"""Examples of any length, as samples of one length."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from megatron.core.datasets.utils import Split

from megatron_ext.chat.conversations import Example


def truncated(examples: list[Example], length: int, strategy: str) -> list[Example]:
    """Without those that have no answer left. The last token is only a label, and takes no room."""
    kept = {"left": slice(-length - 1, None), "right": slice(length + 1), "delete": slice(0)}
    cut = (each[kept[strategy]] if len(each.tokens) > length + 1 else each for each in examples)
    return [each for each in cut if each.has_target]


def pack(sizes: Sequence[int], room: int) -> list[list[int]]:
    """The largest first, each into the fullest bin that it fits."""
    bins: list[list[int]] = []
    spaces: list[tuple[int, int]] = []
    for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
        place = bisect.bisect_left(spaces, (sizes[number], 0))
        space, chosen = spaces.pop(place) if place < len(spaces) else (room, len(bins))
        bins += [[]] if chosen == len(bins) else []
        bins[chosen].append(number)
        bisect.insort(spaces, (space - sizes[number], chosen))
    return bins


class Epochs:
    """An endless order of `count` things, shuffled anew for each pass."""

    def __init__(self, count: int, seed: int) -> None:
        self.count, self.seed, self.epoch = count, seed, -1

    def __getitem__(self, index: int) -> int:
        epoch, place = divmod(index, self.count)
        if epoch != self.epoch:
            self.epoch = epoch
            self.order = np.random.default_rng([self.seed, epoch]).permutation(self.count)
        return int(self.order[place])


class PackedSamples:
    """In the form of upstream's SFT samples. Each example's room is a multiple of `multiple`."""

    def __init__(self, examples: list[Example], length: int, packs: bool, multiple: int) -> None:
        self.examples, self.length = examples, length
        self.sizes = [-(-(len(each.tokens) - 1) // multiple) * multiple for each in examples]
        self.bins = pack(self.sizes, length) if packs else [[n] for n in range(len(examples))]

    def __len__(self) -> int:
        return len(self.bins)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        tokens, labels, mask, positions = np.zeros((4, self.length), np.int64)
        bounds = [0]
        for number in self.bins[index]:
            example, start = self.examples[number], bounds[-1]
            span = slice(start, start + len(example.tokens) - 1)
            tokens[span], labels[span] = example.tokens[:-1], example.tokens[1:]
            mask[span] = example.is_answer[1:]
            positions[start:] = np.arange(self.length - start)
            bounds.append(start + self.sizes[number])
        starts = np.full(self.length + 1, self.length, np.int32)
        starts[: len(bounds) - 1] = bounds[:-1]  # Padding counts to the last example.
        return {
            "tokens": torch.from_numpy(tokens),
            "labels": torch.from_numpy(labels),
            "loss_mask": torch.from_numpy(mask).float(),
            "position_ids": torch.from_numpy(positions),
            "cu_seqlens": torch.from_numpy(starts),
            "max_seqlen": torch.tensor(np.diff(starts).max()),
        }


class Cycled(torch.utils.data.Dataset):
    """As many samples as a run draws. Those for training are shuffled."""

    def __init__(self, samples: Any, split: Split, length: int, seed: int) -> None:
        self.samples, self.split, self.length = samples, split, length
        self.order = Epochs(len(samples), seed) if split == Split.train else None

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.samples[self.order[index] if self.order else index % len(self.samples)]
