"""The loss of each corpus in a blend, and of each validation set, as `loss/NAME` in the record.

Each token's loss is added to its corpus's sum on the device. Nothing waits for the device or for
another replica until a record is due.
"""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.training.callbacks import Callback, CallbackContext
from torch import Tensor

from megatron_ext.data.blends import blend_by_split
from megatron_ext.feature import BatchField, Feature
from megatron_ext.training.batches import Batch, BatchReader
from megatron_ext.training.metrics import MORE_METRICS
from megatron_ext.training.run import Run

_FIELD = "corpus_ids"


class CorpusLosses(Feature):
    name = "the loss of each corpus"

    def is_on(self) -> bool:
        command = self.command
        return command.task.reads_corpora and command.reads_data and not command.has_callers_step

    def callbacks(self, run: Run) -> dict[str, Callback]:
        model = run.config.model.transformer
        # The scheduler mixes samples without their ids, and a replayed graph runs no Python.
        if model.sequence_packing_scheduler or model.cuda_graph_impl == "full_iteration":
            return {}
        blends = blend_by_split(run.config.data.dataset)
        names = [_names(blend[0] if blend else []) for blend in blends]
        if run.config.validation.multiple_validation_sets:
            names[1] = run.config.validation.validation_set_names or names[1]
        if all(len(each) < 2 for each in names):
            return {}
        recorder = LossRecorder(run, *(Sums(each, run.reader.device) for each in names))
        run.reader = CorpusReader(**vars(run.reader), recorder=recorder)
        return {"CorpusLosses": recorder}


def _names(prefixes: list[str]) -> list[str]:
    """Each corpus's file name, or its whole prefix if another corpus has that name."""
    uses = Counter(PurePath(prefix).name for prefix in set(prefixes))
    return [PurePath(each).name if uses[PurePath(each).name] == 1 else each for each in prefixes]


class Sums:
    """One split's losses and tokens on this rank, by corpus."""

    def __init__(self, names: list[str], device: torch.device) -> None:
        self.names = names
        # The last row is for samples that do not say where they are from.
        self.totals = torch.zeros(len(names) + 1, 2, dtype=torch.float64, device=device)

    def add(self, corpora: Tensor, losses: Tensor, mask: Tensor) -> None:
        mask = mask.flatten().double()
        pairs = torch.stack([losses.detach().flatten() * mask, mask], dim=1)
        self.totals.index_add_(0, corpora.flatten(), pairs)

    def take_means(self) -> dict[str, float]:
        """Over all replicas, since the last call. A corpus that gave no token has none."""
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        dist.all_reduce(self.totals, group=group)
        rows = self.totals[:-1].tolist()
        self.totals.zero_()
        losses: dict[str, float] = {}
        tokens: dict[str, float] = {}
        for name, (loss, count) in zip(self.names, rows, strict=True):  # A name can come twice.
            losses[name] = losses.get(name, 0) + loss
            tokens[name] = tokens.get(name, 0) + count
        return {f"loss/{name}": losses[name] / tokens[name] for name in losses if tokens[name]}


class LossRecorder(Callback):
    """It works on the last pipeline stage, whose output is each token's loss."""

    def __init__(self, run: Run, train: Sums, validation: Sums, test: Sums) -> None:
        self.run = run
        self.train = train
        self.validation = validation
        self.test = test
        self.current = train
        self.last_chunk: Any = None
        self.eval_steps = 0
        self.batch: tuple[Tensor, Tensor] | None = None
        """The corpora and the loss mask of the tokens that the model is about to read."""

    def on_data_init_start(self, context: CallbackContext) -> None:
        if parallel_state.is_pipeline_last_stage(ignore_virtual=True):
            self.last_chunk = context.model[-1]
            self.last_chunk.register_forward_hook(self._add)

    def follows(self, chunk: Any) -> bool:
        return chunk is not None and chunk is self.last_chunk and len(self.current.names) > 1

    def with_corpora(self, sample: Batch) -> Batch:
        device = self.current.totals.device
        shape = sample["tokens"].shape
        validation = self.run.config.validation
        if self.current is self.validation and validation.multiple_validation_sets:
            # The sets are read in turn, and no event marks the start of one.
            ends = list(itertools.accumulate(validation.eval_iters))
            corpora = torch.full(shape, bisect.bisect(ends, self.eval_steps), device=device)
        elif "dataset_id" in sample:
            corpora = sample["dataset_id"].to(device, non_blocking=True)[:, None].expand(shape)
        else:
            corpora = torch.full(shape, len(self.current.names), device=device)
        return sample | {_FIELD: corpora}

    def _add(self, chunk: Any, inputs: Any, losses: Tensor) -> None:
        if self.batch is not None:
            corpora, mask = self.batch
            self.current.add(corpora, losses, mask)
            self.batch = None

    def _take_means(self) -> dict[str, float]:
        return self.current.take_means() if self.follows(self.last_chunk) else {}

    def on_log(self, context: CallbackContext) -> None:
        context.user_state[MORE_METRICS] = self._take_means()

    on_train_end = on_log

    def on_train_step_start(self, context: CallbackContext) -> None:
        self.current = self.train  # Even if a time limit has cut a validation short.

    def on_eval_start(self, context: CallbackContext) -> None:
        self._begin(self.validation)

    def on_test_start(self, context: CallbackContext) -> None:
        self._begin(self.test)

    def _begin(self, split: Sums) -> None:
        split.totals.zero_()
        self.current = split
        self.eval_steps = 0
        self.batch = None

    def on_eval_step_end(self, context: CallbackContext) -> None:
        self.eval_steps += 1

    def on_eval_end(self, context: CallbackContext) -> None:
        means = self._take_means()
        # A run that is judged by a rare corpus must outlast a validation that drew none of it.
        judged = self.run.saver.options.validation_metric
        if judged in (f"loss/{name}" for name in self.current.names):
            means.setdefault(judged, math.nan)
        context.total_loss_dict.update(means)
        self.current = self.train

    on_test_end = on_eval_end


@dataclass(frozen=True)
class CorpusReader(BatchReader):
    """Gives each token its corpus as a batch field, which is packed and split as its label is."""

    recorder: LossRecorder

    def read(self, iterator: Iterator[Batch] | None, model: Any, training: bool) -> Batch:
        if not self.recorder.follows(model):
            return super().read(iterator, model, training)
        fields = {**self.fields, _FIELD: BatchField(torch.int64)}
        if iterator is not None:  # Megatron's has only `__next__`.
            iterator = map(self.recorder.with_corpora, iter(iterator.__next__, None))
        inputs = BatchReader.read(replace(self, fields=fields), iterator, model, training)
        self.recorder.batch = inputs.pop(_FIELD), inputs["loss_mask"]
        return inputs
