"""What the probes need to run a piece of Megatron, watch it, and leave nothing behind."""

import os
import socket
import sys
from contextlib import contextmanager
from datetime import timedelta
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig
from megatron.training import training
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_ext.compat import cpu


def raises(kind, message, function, *args, **kwargs):
    """Whether the call ends in this very error. Any other is passed on."""
    try:
        function(*args, **kwargs)
    except kind as error:
        if message not in str(error):
            raise
        return True
    return False


class _Reached(BaseException):
    pass


def first_call(owner, name, function, *args, **kwargs):
    """Runs `function` until it calls `owner.name`. Returns that call, or None if there is none."""
    with patch.object(owner, name, side_effect=_Reached) as stop:
        raises(_Reached, "", function, *args, **kwargs)
    return stop.call_args


class Operators(TorchDispatchMode):
    """Records which of torch's operators run inside it."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(operator)
        return operator(*args, **kwargs or {})


@contextmanager
def cpu_as_gpu(*names):
    """The CPU layer's view of torch, and of its patches only those named."""
    chosen = [each for each in cpu.PATCHES if each.name in names]
    with patch.object(cpu, "PATCHES", chosen), cpu.cpu_layer(), torch.random.fork_rng(devices=[]):
        yield


@contextmanager
def gloo_group(size=1):
    """Rank 0 on the loopback interface. It connects lazily, so the other ranks need not exist."""
    settings = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "TORCH_GLOO_LAZY_INIT": "1"}
    with patch.dict(os.environ, settings), patch.object(sys, "excepthook", sys.excepthook):
        dist.init_process_group(
            "gloo", store=dist.HashStore(), rank=0, world_size=size, timeout=timedelta(seconds=2)
        )
        try:
            yield dist.group.WORLD
        finally:
            dist.destroy_process_group()


def small_config(**fields):
    return TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1, **fields)


@contextmanager
def megatron_optimizer(**fields):
    """The optimizer that the training loop builds, for a layer with a weight and a bias."""
    config = OptimizerConfig(lr=0.1, **fields)
    sharding = DistributedDataParallelConfig(
        use_distributed_optimizer=config.use_distributed_optimizer
    )
    # Upstream's clean-up leaves its lists of ranks set, so the module's names are put back.
    with cpu_as_gpu("cpu-parameter-type"), gloo_group(), patch.dict(vars(parallel_state)):
        try:
            parallel_state.initialize_model_parallel()
            model = DistributedDataParallel(small_config(), sharding, torch.nn.Linear(2, 2))
            yield training.get_megatron_optimizer(config, [model])
        finally:
            parallel_state.destroy_model_parallel()
