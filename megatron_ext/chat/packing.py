"""Examples of any length, as samples of one length.

Most conversations are far shorter than a sample, so several share one. Each keeps its own positions
and its own attention.
"""

import bisect
import math
from collections.abc import Sequence

import numpy as np
import torch

from megatron_ext.chat.conversations import Example


def truncated(examples: list[Example], length: int, strategy: str) -> list[Example]:
    """The examples cut to `length`, less those that have no answer left."""
    most = length + 1  # The last token is only a label, and takes no room.
    part = {"left": slice(-most, None), "right": slice(most), "delete": slice(0)}[strategy]
    cut = (each[part] if len(each.tokens) > most else each for each in examples)
    return [each for each in cut if each.has_target]


def pack(sizes: Sequence[int], room: int) -> list[list[int]]:
    """Bins of indices into `sizes`, by best fit: the largest first, each into the fullest bin."""
    bins: list[list[int]] = []
    spaces: list[tuple[int, int]] = []  # Each bin's free space and number, in order.
    for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
        place = bisect.bisect_left(spaces, (sizes[number], 0))
        if place < len(spaces):
            space, chosen = spaces.pop(place)
        else:
            space = room
            chosen = len(bins)
            bins.append([])
        bins[chosen].append(number)
        bisect.insort(spaces, (space - sizes[number], chosen))
    return bins


class PackedSamples:
    """Samples in upstream's form for SFT. Each example's room is a multiple of `multiple`."""

    def __init__(self, examples: list[Example], length: int, packs: bool, multiple: int) -> None:
        self.examples = examples
        self.length = length
        inputs = [len(each.tokens) - 1 for each in examples]
        self.sizes = [math.ceil(count / multiple) * multiple for count in inputs]
        if packs:
            self.bins = pack(self.sizes, length)
        else:
            self.bins = [[number] for number in range(len(examples))]

    def __len__(self) -> int:
        return len(self.bins)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        tokens, labels, mask, positions = np.zeros((4, self.length), np.int64)
        bounds = [0]
        for number in self.bins[index]:
            example = self.examples[number]
            start = bounds[-1]
            span = slice(start, start + len(example.tokens) - 1)
            tokens[span] = example.tokens[:-1]
            labels[span] = example.tokens[1:]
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
