"""Fills a model from a checkpoint that Megatron's loader would not read for it."""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

from megatron_ext.checkpoints.checkpoint import Checkpoint
from megatron_ext.convert.fsdp import FSDPWeights
from megatron_ext.convert.keys import key_template
from megatron_ext.convert.torch_dist import CheckpointReader, Weights
from megatron_ext.errors import UsageError


@torch.no_grad()
def read_weights(checkpoint: Checkpoint, chunks: list[Any]) -> None:
    folder = checkpoint.folder
    weights: Weights = CheckpointReader(folder) if checkpoint.shapes else FSDPWeights(folder)
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    for chunk in chunks:
        # Each shard is a view of a parameter, and knows its place in the whole weight.
        shards = chunk.sharded_state_dict(metadata={"dp_cp_group": group})
        apply_factories(shards)
        for shard in nested_values(shards):
            if isinstance(shard, ShardedTensor) and not shard.key.endswith("._extra_state"):
                _fill(shard, weights, checkpoint)


def _fill(shard: ShardedTensor, weights: Weights, checkpoint: Checkpoint) -> None:
    stacked = shard.prepend_axis_num  # The axes of layers and of experts.
    key = key_template(shard.key).format(*shard.global_offset[:stacked])
    shape = tuple(shard.global_shape[stacked:])
    stored = weights.shapes.get(key)
    if stored is None or (stored != shape and not shard.allow_shape_mismatch):
        raise UsageError(
            f"{checkpoint.folder} has no {key} of the shape {shape}. To add weights to a model "
            "that Megatron FSDP has saved, pass it through export-hf and import-hf first."
        )
    spans = zip(shard.global_offset[stacked:], shard.local_shape, strict=True)
    own = weights[key][tuple(slice(start, start + size) for start, size in spans)]
    # The vocabulary's padding depends on the layout.
    shard.data[len(own) :] = 0
    shard.data[: len(own)] = own
