"""Sets this process up for a run, and leaves it fit for another."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_logging import destroy_moe_metrics_tracker
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from megatron.training import training as loop
from megatron.training.global_vars import get_tensorboard_writer
from megatron.training.training import destroy_global_state

from megatron_ext.arguments.command import Command
from megatron_ext.launch import host
from megatron_ext.launch.address import spans_nodes
from megatron_ext.launch.ranks import processes_on_this_node


@contextmanager
def restoring_environment() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        # torch keeps the location of its compile cache here, and relies on finding it again.
        kept = {name: value for name, value in os.environ.items() if name.startswith("TORCHIND")}
        os.environ.clear()
        os.environ.update(before | kept)


@contextmanager
def fresh_megatron() -> Iterator[None]:
    """Megatron keeps a run in global variables, and refuses to start while they are set."""
    callers_group = dist.is_initialized()
    destroy_global_state()
    # Left over from an earlier run, this makes a rank enter a collective that the others skip.
    loop._STARTUP_TIMESTAMPS["program_start"] = None
    try:
        yield
    except BaseException as error:
        # After a crash the other ranks may be stuck, and closing the groups would wait for them.
        alone = not dist.is_initialized() or dist.get_world_size() == 1
        if alone or (isinstance(error, SystemExit) and not error.code):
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


def tune(command: Command, stack: ExitStack) -> dict[str, str]:
    """Choose compilation, threads and allocator. Returns the summary's words for them."""
    args = command.args
    if not args.compile:
        stack.enter_context(torch.compiler.set_stance("force_eager"))

    if args.device == "cuda":
        index = 0 if args.external_gpu_device_mapping else args.local_rank
        torch.cuda.set_device(index)
        device = torch.cuda.get_device_name(index)
    else:
        one_node = not spans_nodes(args.dist_url, args.world_size, os.environ)
        neighbours = processes_on_this_node(os.environ) or (args.world_size if one_node else 1)
        threads = host.share_cores(neighbours)
        device = f"CPU, {threads} thread{'s' * (threads > 1)} per process"
        if args.transformer_impl == "torch":
            host.keep_freed_memory()
    return {
        "device": device,
        "kernels": f"{args.transformer_impl}, {'un' * (not args.compile)}compiled",
    }
