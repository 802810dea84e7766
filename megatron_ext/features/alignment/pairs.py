"""What reward models and DPO share: a sample is a pair of answers, the chosen one first."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from megatron.core.datasets.utils import Split
from megatron.training.callbacks import Callback, CallbackContext
from torch import Tensor

from megatron_ext.arguments.lengths import data_parallel_size, global_batch, sample_length
from megatron_ext.compat import devices
from megatron_ext.errors import collecting
from megatron_ext.features.alignment.task import Alignment, ratio
from megatron_ext.toolkit.cycling import Cycled
from megatron_ext.training.report import MEAN_LENGTH
from megatron_ext.training.run import Run

if TYPE_CHECKING:
    from megatron_ext.chat.conversations import Example
    from megatron_ext.features.alignment.rows import AnswerReader
    from megatron_ext.features.alignment.splits import Rows

FILLER = -1
"""The number of a sample that only fills the last batch of a validation."""
_USUAL_BATCH = 16
_USUAL_MICRO_BATCH = 4


class PairTask(Alignment):
    """Pairs are numbered through all splits."""

    passes_per_sample = 2
    is_scored: ClassVar[bool] = False

    def usual_flags(self) -> dict[str, Any]:
        replicas = data_parallel_size(self.args)
        unit = (self.args.micro_batch_size or 1) * replicas
        batch = self.args.global_batch_size or unit * math.ceil(_USUAL_BATCH / unit)
        micro_batch = math.gcd(_USUAL_MICRO_BATCH, batch // replicas)
        return super().usual_flags() | {"global_batch_size": batch, "micro_batch_size": micro_batch}

    def adapt(self) -> None:
        super().adapt()
        args = self.args
        if self.command.opens_files and sample_length(args) and args.tokenizer_type:
            with collecting([]):  # Opening the files reports it.
                held_out = max(map(len, self.splits[1:]))
                self.command.set_default(eval_iters=math.ceil(held_out / self._validation_batch))

    @property
    def _validation_batch(self) -> int:
        return self.args.eval_global_batch_size or global_batch(self.args)

    @functools.cached_property
    def reader(self) -> AnswerReader:
        from megatron_ext.features.alignment.rows import PairReader

        return self.open_reader(PairReader, self.is_scored)

    @functools.cached_property
    def splits(self) -> list[Rows]:
        from megatron_ext.features.alignment.splits import read_splits

        return read_splits(self.command, self.reader, sample_length(self.args), "--seq-length")

    def samples_per_epoch(self) -> float:
        return len(self.splits[0])

    def find(self, number: int) -> tuple[Rows, int]:
        """A pair's split, and its place there."""
        number = max(0, number)  # A filler is any pair.
        for rows in self.splits:
            if number < len(rows):
                return rows, number
            number -= len(rows)
        raise IndexError(number)

    def examples(self, numbers: list[int]) -> list[Example]:
        return [each for rows, index in map(self.find, numbers) for each in rows.examples(index)]

    def datasets(self, run: Run, counts: Any, vp_stage: int | None) -> Any:
        datasets: list[Cycled | None] = []
        first = 0
        for split, rows, count in zip(Split, self.splits, counts, strict=True):
            numbers: Any = range(first, first + len(rows))
            first += len(rows)
            if split != Split.train:  # So that a validation is one whole pass.
                numbers = [*numbers, *[FILLER] * (self._pass_length(len(rows)) - len(rows))]
            datasets.append(Cycled(numbers, split, count, self.args.seed) if len(rows) else None)
        return datasets

    def _pass_length(self, pairs: int) -> int:
        """Megatron gives validation and test the same number of batches."""
        batch = self._validation_batch
        return batch * max(math.ceil(pairs / batch), self.args.eval_iters)

    def forward_step(self, run: Run) -> Callable[..., Any]:
        def step(iterator: Iterator[Tensor], model: Any) -> tuple[Any, Callable[..., Any]]:
            numbers = next(iterator).tolist()
            return self.forward(model, numbers), functools.partial(self._loss, numbers)

        return step

    def _loss(self, numbers: list[int], output: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        counts = devices.send(torch.tensor(numbers) != FILLER, output.device)
        per_pair = self.losses(numbers, output)
        report = {
            name: ratio(torch.where(counts, values, 0).sum(), counts.sum())
            for name, values in per_pair.items()
        }
        return per_pair["lm loss"].mean(), report

    def forward(self, model: Any, numbers: list[int]) -> Tensor:
        raise NotImplementedError

    def losses(self, numbers: list[int], output: Tensor) -> dict[str, Tensor]:
        """`lm loss` and the other metrics, each with a value for every pair."""
        raise NotImplementedError

    def callbacks(self, run: Run) -> dict[str, Callback]:
        return super().callbacks(run) | {"PairLengths": _Lengths(self.splits[0])}


class _Lengths(Callback):
    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def on_train_start(self, context: CallbackContext) -> None:
        context.user_state[MEAN_LENGTH] = self.rows.mean_tokens
