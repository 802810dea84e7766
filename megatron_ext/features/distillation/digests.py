"""A digest of each sample that the model is given, which is the same in any layout."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import CallbackContext
from megatron.training.global_vars import get_run_config, get_train_state
from torch import Tensor

from megatron_ext.features.distillation.shards import Digests

_PRIME = 2**31 - 1  # The product of two numbers below it fits in 64 bits.


def digests_of(labels: Tensor, positions: Tensor) -> Tensor:
    """One for each row. It is a sum, so ranks that each have a part of a row can add theirs up."""
    mixed = (labels.long() * 1_000_003 + positions * 998_244_353 + 1) % _PRIME
    for offset in (12_345, 54_321):  # A linear sum would miss two tokens that change places.
        mixed = (mixed * mixed + offset) % _PRIME
        mixed = mixed ^ (mixed >> 15)
    return mixed.sum(dim=1)


class SampleWatcher:
    """Before each forward pass in training, it hands the micro-batch's digests to `receive`."""

    def __init__(self, context: CallbackContext, receive: Callable[[Digests], None]) -> None:
        self.receive = receive
        self.passes = 0
        model = unwrap_model(context.model)[-1]
        if hasattr(model, "output_layer"):  # Only the last stage is sure to have the labels.
            model.register_forward_pre_hook(self._before_forward, with_kwargs=True)

    def _before_forward(self, model: Any, positional: tuple, named: dict[str, Any]) -> None:
        if not model.training or named.get("labels") is None:
            return
        size = get_run_config().train.micro_batch_size
        labels = named["labels"].reshape(size, -1)  # Packing makes one row of them.
        digests = digests_of(labels, _positions(labels))
        if parallel_state.get_context_parallel_world_size() > 1:
            dist.all_reduce(digests, group=parallel_state.get_context_parallel_group())

        # As upstream pairs outputs with samples: the ranks take micro-batches in turn.
        turn = self.passes % get_num_microbatches()
        self.passes = turn + 1
        ranks = parallel_state.get_data_parallel_world_size()
        place = turn * ranks + parallel_state.get_data_parallel_rank()
        first = get_train_state().consumed_train_samples + place * size
        self.receive(dict(enumerate(digests.tolist(), start=first)))


def _positions(labels: Tensor) -> Tensor:
    """Where in a sample these stand. A context rank has one chunk from each of its ends."""
    ranks = parallel_state.get_context_parallel_world_size()
    positions = torch.arange(labels.shape[1] * ranks, device=labels.device)
    if ranks == 1:
        return positions
    rank = parallel_state.get_context_parallel_rank()
    chunks = positions.chunk(2 * ranks)
    return torch.cat([chunks[rank], chunks[-1 - rank]])
