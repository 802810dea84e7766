"""Megatron keeps a run in global variables. These let one process have several."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from megatron.core.tensor_parallel.random import _fork_rng
from megatron.core.transformer.moe.moe_logging import destroy_moe_metrics_tracker
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from megatron.training import global_vars
from megatron.training import training as loop
from megatron.training.config import PretrainConfigContainer
from megatron.training.global_vars import get_tensorboard_writer
from megatron.training.training import destroy_global_state

from megatron_ext.errors import RunStopped


@contextmanager
def fresh_megatron() -> Iterator[None]:
    """Megatron refuses to start while they are set, so they are cleared before and after."""
    callers_group = dist.is_initialized()
    destroy_global_state()
    # Left over from an earlier run, this makes a rank enter a collective that the others skip.
    loop._STARTUP_TIMESTAMPS["program_start"] = None
    try:
        yield
    except BaseException as error:
        # After a crash the other ranks may be stuck, and closing the groups would wait for them.
        alone = not dist.is_initialized() or dist.get_world_size() == 1
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        if alone or is_clean_exit or isinstance(error, RunStopped):
            _tear_down(callers_group)
        raise
    _tear_down(callers_group)


def _tear_down(keep_process_group: bool) -> None:
    if writer := get_tensorboard_writer():
        writer.close()
    destroy_global_state()
    destroy_moe_metrics_tracker()
    MTPLossLoggingHelper.reset_metrics_tracker()
    if dist.is_initialized() and not keep_process_group:
        dist.destroy_process_group()


@contextmanager
def as_the_current_run(args: Namespace, config: PretrainConfigContainer) -> Iterator[None]:
    """For loading a second model. Megatron's loader reads these, and writes to the train state."""
    theirs = {"_GLOBAL_ARGS": args, "_GLOBAL_RUN_CONFIG": config, "_GLOBAL_TRAIN_STATE": None}
    before = {name: getattr(global_vars, name) for name in theirs}
    vars(global_vars).update(theirs)
    try:
        with _fork_rng():  # Building a model draws random numbers.
            yield
    finally:
        vars(global_vars).update(before)
