"""Lets tensor-parallel ranks learn a batch's documents without waiting for their GPUs.

Only the first of them reads the batch. The others get it on the device, behind all queued work.
"""

from dataclasses import replace
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.training.callbacks import Callback, CallbackContext

from megatron_ext.training.run import Run


class HostGroup(Callback):
    def __init__(self, run: Run) -> None:
        self.group: Any = None
        run.reader = replace(run.reader, host_group=lambda: self.group)

    def on_data_init_start(self, context: CallbackContext) -> None:
        own = dist.get_process_group_ranks(parallel_state.get_tensor_model_parallel_group())
        by_rank = [own] * dist.get_world_size()
        dist.all_gather_object(by_rank, own)
        groups = [ranks for rank, ranks in enumerate(by_rank) if ranks[0] == rank]
        self.group, _ = dist.new_subgroups_by_enumeration(groups, backend="gloo")
