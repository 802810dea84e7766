"""The rows of each split: mixed by weight, and without those that are too long."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ext.arguments.command import Command
from megatron_ext.chat.conversations import Example
from megatron_ext.preprocess.conversations import ConversationReader, TokenizedFile
from megatron_ext.preprocess.mixing import Source, repeated, repeats_of, sources_by_split


@dataclass(frozen=True)
class Rows:
    files: list[TokenizedFile]
    places: np.ndarray
    """For each row: its file's number, its number in that file, and its tokens."""

    def __len__(self) -> int:
        return len(self.places)

    def examples(self, index: int) -> list[Example]:
        file, row = self._find(index)
        return [file[number] for number in file.examples_of(row, row + 1)]

    def extra(self, index: int) -> Any:
        file, row = self._find(index)
        return file.extra(row)

    def path(self, index: int) -> Path:
        return self._find(index)[0].path

    @property
    def mean_tokens(self) -> float:
        return float(self.places[:, 2].mean())

    def checksum(self) -> int:
        """Of the rows themselves, wherever their files are."""
        checksum = zlib.crc32(self.places.tobytes())
        for file in self.files:
            for name in ("tokens", "is_answer"):
                checksum = zlib.crc32(file.arrays[name].data, checksum)
        return checksum

    def _find(self, index: int) -> tuple[TokenizedFile, int]:
        file, row, _ = self.places[index]
        return self.files[file], int(row)


def read_splits(command: Command, reader: ConversationReader, room: int, why: str) -> list[Rows]:
    """No example of theirs has more than `room` tokens. `why` says where that limit is from."""
    splits = []
    notices: list[str] = []
    for split, sources in sources_by_split(command, reader, notices):
        files: list[TokenizedFile] = []
        parts = [np.empty((0, 3), np.int64)]
        too_long = 0
        for source, times in zip(sources, repeats_of(sources, notices), strict=True):
            places, longest = _places(source, len(files))
            files += source.files
            fitting = places[longest <= room]
            too_long += len(places) - len(fitting)
            parts += [fitting[chosen] for chosen in repeated(np.arange(len(fitting)), times)]
        splits.append(Rows(files, np.concatenate(parts)))
        if count := sum(source.rows for source in sources):
            notices.append(
                f"{split}: {count:,} rows, of which {too_long:,} are left out for having more "
                f"than {room:,} tokens ({why})."
            )
    command.notices += dict.fromkeys(notices)
    return splits


def _places(source: Source, first_file: int) -> tuple[np.ndarray, np.ndarray]:
    """As `Rows.places`, and the tokens of each row's longest example."""
    places = [np.empty((0, 3), np.int64)]
    longest = [np.empty(0, np.int64)]
    for number, file in enumerate(source.files, first_file):
        rows = np.arange(*file.rows_in(source.span))
        if len(rows):
            lengths = file.lengths().reshape(file.rows, -1)[rows]  # All have as many examples.
            places.append(np.stack([np.full(len(rows), number), rows, lengths.sum(1)], axis=1))
            longest.append(lengths.max(axis=1))
    return np.concatenate(places), np.concatenate(longest)
