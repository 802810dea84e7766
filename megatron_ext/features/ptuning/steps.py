"""P-tuning's datasets, forward step and loss.

A sample is only a row's number. Its tokens are looked up in the forward step, which joins a
micro-batch's texts into one row.
"""

import functools
import statistics
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.datasets.utils import Split
from megatron.training.callbacks import Callback, CallbackContext
from torch import Tensor

from megatron_ext.features.ptuning.classifier import Classifier
from megatron_ext.features.ptuning.rows import Row
from megatron_ext.toolkit.cycling import Cycled
from megatron_ext.training.report import MEAN_LENGTH

_PADDING = -1


class Examples:
    def __init__(
        self, classifier: Classifier, rows: dict[str, list[Row]], notices: list[str]
    ) -> None:
        self.classifier = classifier
        self.rows = rows
        self.tokens = {
            split: classifier.encode([row.text for row in rows.get(split, [])], notices)
            for split in ("train", "valid")
        }

    def datasets(self, counts: Any, validation_batch: int, seed: int) -> list[Any]:
        training = Cycled(range(len(self.rows["train"])), Split.train, counts[0], seed)
        if "valid" not in self.rows:
            return [training, None, None]
        # Each validation is one whole pass, whose last batch is filled up.
        numbers = list(range(len(self.rows["valid"])))
        numbers += [_PADDING] * (-len(numbers) % validation_batch)
        return [training, Cycled(numbers, Split.valid, counts[1], 0), None]

    def forward_step(self, iterator: Iterator[Tensor], model: Any) -> Any:
        split = "train" if model.training else "valid"
        numbers = next(iterator).tolist()
        scores = self.classifier.scores(model, [self.tokens[split][number] for number in numbers])
        labels = [_PADDING if n == _PADDING else self.rows[split][n].label for n in numbers]
        return scores, functools.partial(_loss, torch.tensor(labels, device=scores.device))


def _loss(labels: Tensor, scores: Tensor) -> Any:
    loss = F.cross_entropy(scores, labels, ignore_index=_PADDING, reduction="sum")
    count = (labels != _PADDING).sum()
    right = (scores.argmax(dim=1) == labels).sum()
    # Megatron reports each metric as a sum over a count.
    sums = {"lm loss": loss.detach(), "accuracy": right.float()}
    return loss, count.int(), {name: torch.stack([v, count.float()]) for name, v in sums.items()}


class Bookkeeping(Callback):
    def __init__(self, examples: Examples, eval_interval: int) -> None:
        self.examples = examples
        self.eval_interval = eval_interval

    def on_train_start(self, context: CallbackContext) -> None:
        context.user_state[MEAN_LENGTH] = statistics.fmean(map(len, self.examples.tokens["train"]))

    def on_train_end(self, context: CallbackContext) -> None:
        if context.train_state.iteration % self.eval_interval == 0:
            context.train_state.do_valid = False  # It has just been done.
