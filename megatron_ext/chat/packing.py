"""Examples of any length, as samples of one length.

Most conversations are far shorter than a sample, so several share one. Each keeps its own positions
and its own attention.
"""

import bisect
import heapq
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from megatron_ext.chat.conversations import Example


@dataclass(frozen=True)
class Packing:
    length: int
    strategy: str = "right"
    """What an example that is too long loses."""
    packs: bool = True
    multiple: int = 1
    """Each example's room is a multiple of this."""

    def cut(self, example: Example) -> Example:
        most = self.length + 1  # The last token is only a label, and takes no room.
        if len(example.tokens) <= most:
            return example
        parts = {"left": slice(-most, None), "right": slice(most), "delete": slice(0)}
        return example[parts[self.strategy]]

    def room[Size: (int, np.ndarray)](self, tokens: Size) -> Size:
        """What an example of that many tokens takes, once it is cut."""
        return -(-(tokens - 1) // self.multiple) * self.multiple

    def bins(self, rooms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The examples' numbers, sample by sample, and where each sample's begin and end."""
        if not self.packs:
            return np.arange(len(rooms)), np.arange(len(rooms) + 1)
        largest_first = np.argsort(-rooms, kind="stable")
        bins = _best_fit(rooms[largest_first], self.length)
        bounds = np.concatenate([[0], np.bincount(bins).cumsum()])
        return largest_first[np.argsort(bins, kind="stable")], bounds


def _best_fit(sizes: np.ndarray, room: int) -> np.ndarray:
    """Each size's bin: the fullest that has room, and of those the first."""
    chosen = np.empty(len(sizes), np.int64)
    spaces: list[int] = []  # In order. Each is free in at least one bin.
    bins_by_space: dict[int, list[int]] = {}
    count = 0
    for index, size in enumerate(map(int, sizes)):
        place = bisect.bisect_left(spaces, size)
        if place == len(spaces):
            space, number = room, count
            count += 1
        else:
            space = spaces[place]
            number = heapq.heappop(bins_by_space[space])
            if not bins_by_space[space]:
                del spaces[place], bins_by_space[space]
        chosen[index] = number
        if space - size not in bins_by_space:
            bisect.insort(spaces, space - size)
        heapq.heappush(bins_by_space.setdefault(space - size, []), number)
    return chosen


@dataclass(frozen=True)
class PackedSamples:
    """Samples in upstream's form for SFT."""

    example: Callable[[int], Example]
    order: np.ndarray
    bounds: np.ndarray
    """These two are as `Packing.bins` gives them."""
    packing: Packing

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def first_examples(self, count: int) -> list[Example]:
        return [self.packing.cut(self.example(each)) for each in np.sort(self.order)[:count]]

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        length = self.packing.length
        tokens, labels, mask, positions = np.zeros((4, length), np.int64)
        is_padding = np.ones(length, bool)
        bounds = [0]
        for number in self.order[self.bounds[index] : self.bounds[index + 1]]:
            example = self.packing.cut(self.example(number))
            start = bounds[-1]
            span = slice(start, start + len(example.tokens) - 1)
            tokens[span] = example.tokens[:-1]
            labels[span] = example.tokens[1:]
            mask[span] = example.is_answer[1:]
            is_padding[span] = False
            positions[start:] = np.arange(length - start)
            bounds.append(start + self.packing.room(len(example.tokens)))
        starts = np.full(length + 1, length, np.int32)
        starts[: len(bounds) - 1] = bounds[:-1]  # Padding counts to the last example.
        return {
            "tokens": torch.from_numpy(tokens),
            "labels": torch.from_numpy(labels),
            "loss_mask": torch.from_numpy(mask).float(),
            "padding_mask": torch.from_numpy(is_padding),
            "position_ids": torch.from_numpy(positions),
            "cu_seqlens": torch.from_numpy(starts),
            "max_seqlen": torch.tensor(np.diff(starts).max()),
        }
